"""Speculative decoding: drafters, and the choice of their drafts. It may import the sequence."""
