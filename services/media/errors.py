"""The error for a file that its sender must mend."""


class MediaError(Exception):
    """A media part cannot be fetched or read. The caller knows which part it is."""
