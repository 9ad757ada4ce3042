"""The workloads of `triptych bench`, for any OpenAI-compatible server. It imports no service."""
