"""Anthropic's Messages API. It imports from `openai/` only the chat options that it refuses."""
