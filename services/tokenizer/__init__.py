"""The tokenizer, chat template, end tokens and grammars, which gateway and LM share.

This package may import runtime and config.
"""
