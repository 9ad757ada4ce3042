"""OpenAI's HTTP API, with vLLM's extensions to it. It imports no other protocol."""
