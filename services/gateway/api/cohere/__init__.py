"""Cohere's reranking route, which vLLM and Jina share. It may import the openai folder."""
