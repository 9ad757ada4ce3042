"""Layers that several model families share. It may import backends, loading and interface."""
