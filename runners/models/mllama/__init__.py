"""Llama 3.2 Vision. Of other families it may import only Llama."""
