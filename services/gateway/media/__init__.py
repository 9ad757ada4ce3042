"""Fetches and decodes a request's files into units. It may import observability and request."""
