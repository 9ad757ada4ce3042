"""The built-in embedding store."""
