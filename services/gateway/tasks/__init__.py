"""Each file here handles one kind of request, from its validation to its result.

This package may import pipeline and the layers below it.
"""
