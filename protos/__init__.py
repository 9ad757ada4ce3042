"""Wire contracts and their generated stubs."""
