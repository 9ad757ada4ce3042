"""Runners for AWS Neuron. Only `sdk.py` imports the SDK; `support.py` says what it can serve."""
