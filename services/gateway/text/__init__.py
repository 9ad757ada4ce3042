"""From messages to tokens, and from tokens to an answer."""
