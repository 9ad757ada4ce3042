"""Anthropic's Messages API. It may import `openai/`, for the HTTP call and an answer's blocks."""
