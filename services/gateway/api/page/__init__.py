"""The status page, with its files in static/. It imports no other protocol."""
