"""Fetches, decodes and cuts the files in requests."""
