"""The Python client, whose names users import from `triptych`.

It also installs alone, so it may import only what deploy/pkg/client lists.
"""
