"""The tokenizer and grammars, which gateway and LM share.

This package may import runtime and config.
"""
