"""Embedders and rerankers that run on LM replicas. Each adds a head to a family that generates."""
