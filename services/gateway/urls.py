"""Turns a media URL into bytes."""

import asyncio
import base64
import binascii
import functools
from collections.abc import Collection
from urllib.parse import unquote_to_bytes

import httpx

from triptych.services.gateway.errors import MediaError

MAX_BYTES = 64 << 20
MAX_REDIRECTS = 3
TIMEOUT_SECONDS = 20

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[:64].lstrip().lower().startswith("data:")


def read_data_url(url: str) -> bytes:
    """Takes parameters, any letter case, wrapped lines, either alphabet, and missing padding."""
    header, comma, body = url.partition(",")
    if not comma:
        raise MediaError("the data URL has no comma")
    data = unquote_to_bytes(body)
    if "base64" not in (parameter.strip() for parameter in header.lower().split(";")[1:]):
        return data
    data = data.translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise MediaError("the data URL is not valid base64") from None


class Fetcher:
    """Fetches only from hosts that the operator named, also after a redirect."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed = {host.lower().strip("[]") for host in allowed_hosts}

    @functools.cached_property
    def _client(self) -> httpx.AsyncClient:
        # A compressed body could grow past the limit within one chunk.
        return httpx.AsyncClient(headers={"accept-encoding": "identity"}, timeout=None)

    async def fetch(self, url: str) -> bytes:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._follow(httpx.URL(url))
        except TimeoutError:
            raise MediaError(f"the URL took over {TIMEOUT_SECONDS} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise MediaError(f"the URL cannot be fetched: {error!s:.200}") from None

    async def _follow(self, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise MediaError("a URL must start with data:, http: or https:")
            if url.host not in self._allowed:
                raise MediaError(
                    f"the host {url.host!r} is not allowed; send the file's bytes, or have the "
                    "operator pass --allow-media-host"
                )
            async with self._client.stream("GET", url) as response:
                self._client.cookies.clear()  # One user's must not go out with another's URL.
                if response.next_request is None:
                    return await _body(response)
                url = response.next_request.url
        raise MediaError(f"the URL redirects more than {MAX_REDIRECTS} times")

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()


async def _body(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise MediaError(f"the URL answered {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_BYTES:
            raise MediaError(f"the file is larger than {MAX_BYTES >> 20} MiB")
    return bytes(body)
