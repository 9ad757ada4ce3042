"""What every process needs: the gRPC server, keys, TLS, logs, identities and the load report.

It may import config.
"""
