"""Tensor parallelism: the first rank runs the service, and the others repeat its decoder calls.

It may import what execution may, and the family interface.
"""
