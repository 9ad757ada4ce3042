"""The KV connector: decode reads a prompt's pages from prefill, while prefill computes the rest.

It may import the transports.
"""
