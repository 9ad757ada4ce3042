"""Errors whose message is meant for people."""


class SetupError(Exception):
    """A service cannot start as asked. The message is one line that names the cause."""


class UnsupportedVariantError(SetupError):
    """A native family lacks what a checkpoint's config asks for. The transformers tier may not."""


class GrammarError(Exception):
    """A request's grammar is wrong, too costly, or has led to a dead end."""


class DeviceLostError(Exception):
    """A runner can compute nothing more, so its replica must be replaced."""
