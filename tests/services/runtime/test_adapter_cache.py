import asyncio
from unittest import mock

import pytest
from blake3 import blake3

from triptych.protos.internal.replica_pb2 import PutAdapterRequest
from triptych.services.runtime import adapter_cache
from triptych.services.runtime.adapter_cache import AdapterCache


class Refused(Exception):
    pass


class Loader:
    lora_bytes = staticmethod(len)

    def load_lora(self, part):
        if part == b"oom":
            raise MemoryError
        return part


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(adapter_cache, "GRACE_SECONDS", 0)
    cache = AdapterCache(16)
    cache.loaders["lm"], cache.max_bytes = Loader(), 10
    return cache


def digest(data):
    return blake3(data).digest()


async def put(cache, data):
    def abort(code, cause):
        raise Refused(cause)

    await cache.Put(PutAdapterRequest(part="lm", data=data), mock.Mock(abort=abort))
    await asyncio.sleep(0.001)  # Its grace ends.


async def test_idle_adapters_make_room_before_one_in_use(cache):
    await put(cache, b"aaaa")
    with cache.using(digest(b"aaaa")):
        await put(cache, b"bbbb")
        await put(cache, b"cccc")
        assert [cache.lacks(digest(d)) for d in (b"aaaa", b"bbbb", b"cccc")] == [False, True, False]


async def test_an_adapter_waits_for_the_room_of_one_in_use_which_takes_no_more_work(cache):
    await put(cache, b"a" * 8)
    with cache.using(digest(b"a" * 8)) as adapter:
        waiting = asyncio.create_task(put(cache, b"b" * 8))
        while not cache.lacks(digest(b"a" * 8)):
            await asyncio.sleep(0.001)
        assert adapter == b"a" * 8 and cache.used_bytes == 8 and not waiting.done()
    await waiting
    assert not cache.lacks(digest(b"b" * 8)) and cache.used_bytes == 8


async def test_what_does_not_fit_is_refused_and_evicts_nothing(cache, monkeypatch):
    await put(cache, b"a")
    with pytest.raises(Refused, match="adapter_cache_mb"):
        await put(cache, b"b" * 11)
    with pytest.raises(Refused, match="MemoryError"):
        await put(cache, b"oom")
    monkeypatch.setattr(adapter_cache, "available_memory", lambda: 5)
    with pytest.raises(Refused, match="free"):
        await put(cache, b"cc")
    assert cache.used_bytes == 1
