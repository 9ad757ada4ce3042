"""Turns chat messages and tools into prompt tokens.

This package may import observability and request.
"""
