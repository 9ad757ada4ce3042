"""Mistral 3. Of other families it may import only Llama."""
