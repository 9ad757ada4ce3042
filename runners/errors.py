"""Errors whose message is meant for the operator."""


class SetupError(Exception):
    """A service cannot start as asked. The message is one line that names the cause."""
