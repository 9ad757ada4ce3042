"""Qwen2-Audio. Of other families it may import only Llama."""
