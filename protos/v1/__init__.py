"""The public gRPC API. Fields are added to it and never removed or renumbered."""
