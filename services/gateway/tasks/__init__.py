"""A file for each kind of request, from validation to result.

It may import pipeline and all below that.
"""
