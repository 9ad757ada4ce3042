"""The public gRPC services, Inference and Admin. It imports no other protocol."""
