"""LLaVA-1.5 and LLaVA-NeXT. Of other families it may import only Llama."""
