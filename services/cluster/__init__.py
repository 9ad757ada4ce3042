"""Hosting the services on Ray. No other package imports Ray."""
