"""Reads data URLs."""

from urllib.parse import unquote, unquote_to_bytes

from triptych.services.media.errors import MediaError

MAX_ESCAPES = 1 << 23  # Each takes some 50 bytes of memory while it is read.


def is_data_url(url: str) -> bool:
    return url[:64].lstrip().lower().startswith("data:")


def read_data_url(url: str) -> bytes:
    """Returns a data URL's bytes. Raises MediaError.

    It accepts parameters, any letter case, wrapped lines, either alphabet, and missing padding.
    """
    import pybase64  # The GPU's tests run on an image that lacks it, and send no data URL.

    header, comma, body = url.partition(",")
    if not comma:
        raise MediaError("the data URL has no comma")
    if "%" in body and body.count("%") > MAX_ESCAPES:
        raise MediaError(f"the data URL has more than {MAX_ESCAPES} escapes; use plain base64")
    if "base64" not in map(str.strip, header.lower().split(";", 64)[1:]):
        return unquote_to_bytes(body)
    data = unquote(body).rstrip("= \t\r\n").replace("-", "+").replace("_", "/")
    try:
        return pybase64.b64decode(data, padded=False, ignorechars=b" \t\r\n")
    except ValueError:
        raise MediaError("the data URL is not valid base64") from None
