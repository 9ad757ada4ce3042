"""Measurements behind docs/performance.md. Run one with `make bench-NAME`."""
