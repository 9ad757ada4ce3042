"""The tokenizer and grammars, which gateway and LM share. It may import runtime and config."""
