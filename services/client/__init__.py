"""The Python client, whose names users import from `triptych`. It may import runtime and config."""
