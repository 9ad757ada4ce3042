"""The built-in embedding store. It may import runtime and config."""
