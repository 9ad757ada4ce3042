"""One process of a cluster: builds a role's services and hosts them, with its other ranks.

It may import every service. No service imports it.
"""
