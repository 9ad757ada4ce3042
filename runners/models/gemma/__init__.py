"""Gemma 3 and Gemma 4. Of other families it may import only Llama."""
