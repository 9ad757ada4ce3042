"""The encoder and LM runners, sampling, and what they ask of a model family.

It may import layers, backends, loading and interface.
"""
