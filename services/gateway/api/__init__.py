"""The protocols that clients speak: gRPC, KServe and OpenAI's HTTP API."""
