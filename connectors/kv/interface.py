"""The error of a hand-off."""


class KvLostError(Exception):
    """The KV cannot be had, and must be computed again."""
