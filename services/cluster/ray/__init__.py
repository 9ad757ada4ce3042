"""Hosts replicas as Ray actors under one supervisor. No other folder imports Ray."""
