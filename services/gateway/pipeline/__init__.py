"""A request's way through encoders, prefill and decode, and its failover.

It may import routing and all below that.
"""
