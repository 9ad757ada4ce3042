"""KServe's v2 protocol, for Triton's clients. It may import the grpc and openai folders."""
