"""Turns sampled tokens into text, reasoning and tool calls, and builds grammars for them.

This package may import observability and request.
"""
