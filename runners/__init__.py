"""Internal: models and the code that runs them. Importing this package loads no torch.

Imports run down this list: models, execution, layers, backends, loading, interface.
"""
