"""Entries in a Valkey or Redis server. Its `maxmemory` bounds them, and so does their lifetime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from valkey import ValkeyError
from valkey.asyncio import BlockingConnectionPool, SSLConnection, Valkey

from triptych.connectors.ec.interface import EcError
from triptych.connectors.tls import MutualTls, TlsError

PASSWORD = "TRIPTYCH_VALKEY_PASSWORD"
DEFAULT_TTL_SECONDS = 24 * 3600
TIMEOUT_SECONDS = 10
FORM = "valkey://[USER:PASSWORD@]HOST[:PORT][/DB][?ttl_seconds=N]"


def _key(mm_hash: bytes) -> str:
    return f"triptych:ec:{mm_hash.hex()}"


class _MutualTlsConnection(SSLConnection):
    """Shows the cluster's current certificate, and checks the server's against its host name."""

    def __init__(self, tls: MutualTls, **options: Any) -> None:
        super().__init__(**options)
        self._tls = tls

    def _connection_arguments(self) -> Mapping[str, Any]:
        try:
            context = self._tls.current().external_context
        except TlsError as error:
            raise OSError(str(error)) from None
        return {"host": self.host, "port": self.port, "ssl": context}


class ValkeyConnector:
    def __init__(self, url: str, tls: MutualTls | None = None) -> None:
        try:
            parts = urlsplit(url)
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
            self._ttl = int(options.pop("ttl_seconds", DEFAULT_TTL_SECONDS))
            self._where = f"{parts.hostname}:{parts.port or 6379}"
            if options or not parts.hostname or self._ttl < 1 or int(parts.path[1:] or 0) < 0:
                raise ValueError
        except ValueError:
            raise EcError(f"the URL should be {FORM}") from None
        pool = BlockingConnectionPool.from_url(
            parts._replace(query="").geturl(),
            password=os.environ.get(PASSWORD),
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            timeout=TIMEOUT_SECONDS,
        )
        if tls:
            pool.connection_class = _MutualTlsConnection
            pool.connection_kwargs["tls"] = tls
        elif parts.scheme == "valkeys":
            # By default the library accepts a trusted CA's certificate for any host.
            pool.connection_kwargs["ssl_check_hostname"] = True
        self._client = Valkey.from_pool(pool)

    async def has(self, mm_hashes: Sequence[bytes]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for mm_hash in mm_hashes:
            pipeline.expire(_key(mm_hash), self._ttl)
        try:
            return [bool(found) for found in await pipeline.execute()]
        except (ValkeyError, OSError):
            return [False] * len(mm_hashes)

    async def push(self, mm_hash: bytes, entry: bytes) -> None:
        try:
            await self._client.set(_key(mm_hash), entry, ex=self._ttl)
        except (ValkeyError, OSError) as error:
            raise EcError(f"Valkey at {self._where} failed: {error}") from None

    async def pull(self, mm_hash: bytes) -> bytes | None:
        try:
            entry: bytes | None = await self._client.getex(_key(mm_hash), ex=self._ttl)
        except (ValkeyError, OSError):
            return None
        return entry

    async def close(self) -> None:
        await self._client.aclose()
