"""The replicas that a gateway knows, their load, and the choice among them.

It may import observability and request.
"""
