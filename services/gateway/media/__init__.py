"""Fetches and decodes a request's files into units.

This package may import observability and request.
"""
