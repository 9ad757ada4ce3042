"""Turns chat messages and tools into prompt tokens. It may import observability and request."""
