"""Internal: models and the code that runs them. Importing this package loads no torch."""
