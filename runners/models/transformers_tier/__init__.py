"""Serves any other decoder or vision-language model on transformers' own modules.

Their attention is ours, on paged KV, and on a CPU so are their linear modules. It imports no other
family.
"""
