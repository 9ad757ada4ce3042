"""Idefics3 and SmolVLM. Of other families it may import only Llama."""
