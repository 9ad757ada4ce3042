"""Leads a request through encoders, prefill and decode, and fails it over when a replica is lost.

This package may import routing and the layers below it.
"""
