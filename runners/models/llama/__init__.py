"""Llama-like text decoders, which most other families build on. It imports no other family."""
