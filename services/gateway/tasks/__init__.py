"""Each task handles one kind of request, from its validation to its result.

To add one, write a TaskHandler in a file here, and give it an entry in registry.py.
"""
