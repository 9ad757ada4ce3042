"""Metrics, traces and the request log. It may import request."""
