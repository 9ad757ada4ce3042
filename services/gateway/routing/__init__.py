"""The replicas that a gateway knows, their load, and the choice among them.

This package may import observability and request.
"""
