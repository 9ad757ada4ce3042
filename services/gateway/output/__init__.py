"""Turns sampled tokens into text, reasoning and tool calls, and builds grammars for them.

It may import observability and request.
"""
