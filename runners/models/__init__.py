"""The model families, one folder each, and their registry. It may import all of runners."""
