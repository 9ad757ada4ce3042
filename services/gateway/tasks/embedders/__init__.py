"""Reads the inputs of an embedding request, and embeds them as each kind of model does."""
