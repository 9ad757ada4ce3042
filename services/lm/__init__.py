"""The LM service, which plays prefill, decode or both.

It may import tokenizer, runtime and config.
"""
