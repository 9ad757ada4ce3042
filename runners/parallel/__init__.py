"""Tensor parallelism. The first rank runs the service, and the others repeat its decoder calls."""
