"""The encoders of the model families, on the shared layers."""
