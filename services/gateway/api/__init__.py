"""Translates each client protocol to and from the gRPC API's messages, a folder a protocol.

It may import all of the gateway but service.py.
"""
