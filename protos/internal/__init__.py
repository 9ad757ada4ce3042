"""Internal: what Triptych's own services say to each other."""
