"""The rerank API that Cohere and Jina share, and vLLM's score API, which has the same inputs."""
