"""One GPU over gRPC, with random weights, beside transformers and the device's measured limits."""
