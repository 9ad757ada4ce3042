"""Llama-like decoders that embed texts, such as Qwen3-Embedding. It imports no other family."""
