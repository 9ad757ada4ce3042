"""Reads users' files. Gateways read their headers, and encoders decode them."""
