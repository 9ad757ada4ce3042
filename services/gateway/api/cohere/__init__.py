"""Cohere's reranking route, which vLLM and Jina share. It imports no other protocol."""
