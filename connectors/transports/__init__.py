"""Transports copy regions of one replica's memory into another's. KV and embeddings both use them.

It may import only `channels.py`, `tls.py` and the protos.
"""
