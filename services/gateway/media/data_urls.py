"""Reads data URLs, a slice at a time so that other threads can run."""

import binascii
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from triptych.services.gateway.request.errors import MediaError

SLICE = 1 << 18
LONGEST_HEADER = 4096

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[:64].lstrip().lower().startswith("data:")


def read_data_url(url: str) -> bytes:
    """Returns a data URL's bytes. Raises MediaError.

    It accepts parameters, any letter case, wrapped lines, either alphabet, and missing padding.
    """
    comma = url.find(",", 0, LONGEST_HEADER)
    if comma < 0:
        raise MediaError("the data URL has no comma")
    slices = map(unquote_to_bytes, _slices(url, comma + 1))
    if "base64" not in (parameter.strip() for parameter in url[:comma].lower().split(";")[1:]):
        return b"".join(slices)
    parts, rest, padded = [], b"", False
    try:
        for data in slices:
            data = data.translate(_URL_SAFE, delete=b" \t\r\n")
            if padded and data.strip(b"="):
                raise binascii.Error
            padded |= data.endswith(b"=")
            rest += data.rstrip(b"=")
            whole = len(rest) // 4 * 4
            if b"=" in rest:
                raise binascii.Error
            parts.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        parts.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error:
        raise MediaError("the data URL is not valid base64") from None
    return b"".join(parts)


def _slices(text: str, start: int) -> Iterator[str]:
    while start < len(text):
        end = start + SLICE
        if (escape := text.find("%", end - 2, end)) >= 0:  # An escape stays with its digits.
            end = escape
        yield text[start:end]
        start = end
