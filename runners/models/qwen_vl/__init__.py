"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5. Of other families it may import only Llama."""
