"""The encoder service: units in, embeddings out. It may import runtime and config."""
