"""The Python client. Import its names from `triptych`; these modules are internal."""
