"""Cuts a request's media into units, and names each by its mm_hash."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blake3 import blake3

from triptych.protos.v1.inference_pb2 import MediaInfo
from triptych.runners.media import Facts, Kind, Options, Plan, UnitData, Vision
from triptych.services.gateway.admission import Ticket
from triptych.services.gateway.errors import MediaError, bad_media, invalid, media_gone, too_long
from triptych.services.gateway.media.cutter import Cutter, Source
from triptych.services.gateway.media.data_urls import is_data_url, read_data_url
from triptych.services.gateway.media.fetcher import Fetcher
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.images import picture_size
from triptych.services.gateway.media.options import capped
from triptych.services.gateway.media.videos import check_video, video_facts
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.validation import MediaPart
from triptych.services.identity import Namer
from triptych.services.settings import Settings

MEMO_FILES = 8192  # About a kilobyte each.


@dataclass(frozen=True)
class Media:
    """One file of a request."""

    handle: Handle
    plan: Plan
    hashes: tuple[bytes, ...]
    units: Sequence[Callable[[], Awaitable[UnitData]]]  # Empty if only a handle was sent.

    @property
    def info(self) -> MediaInfo:
        (width, height), plan = self.plan.size, self.plan
        frames, units = len(plan.frames), len(plan.units)
        return MediaInfo(width=width, height=height, frames=frames, units=units, tokens=plan.tokens)


class MediaReader:
    def __init__(self, vision: Vision, settings: Settings, metrics: Metrics) -> None:
        self._vision, self._limits, self._metrics = vision, settings.limits, metrics
        self._fetcher, self._cutter = Fetcher(settings), Cutter(vision, settings.limits)
        self._memo: OrderedDict[bytes, Handle] = OrderedDict()  # So that no file is decoded twice.

    async def read(
        self,
        parts: Sequence[MediaPart],
        options: Options,
        namer: Namer,
        room: float,
        ticket: Ticket,
    ) -> list[Media]:
        """Checks every file's header against the limits, and their tokens against the room,
        before it decodes any."""
        if len(parts) > (most := self._limits.media):
            raise invalid("messages", f"{len(parts)} files are more than {most} (limits.media)")
        inspected, tokens = [], 0
        for part in parts:
            with _blaming(part):
                file = part.source
                if isinstance(file, str) and not part.is_handle and not is_data_url(file):
                    file = await self._fetcher.fetch(file, ticket)
                own = replace(options, low_detail=part.low_detail)
                found, plan = await asyncio.to_thread(self._inspect, part, file, own, namer.salt)
            inspected.append((found, plan))
            if (tokens := tokens + plan.tokens) > room:
                raise too_long(
                    f"the files up to {part.field} take {tokens} tokens, which exceeds "
                    f"the context length of {room}"
                )
        if outdated := [i for i, pair in enumerate(inspected) if _is_outdated(*pair)]:
            raise media_gone(outdated)
        media = []
        for part, (found, plan) in zip(parts, inspected, strict=True):
            if isinstance(found, Handle):
                media.append(Media(found, plan, tuple(map(namer.mm_hash, found.digests)), ()))
                continue
            with _blaming(part):
                handle = await self._cut(found)
            if handle.facts != found.facts:  # It has been turned upright.
                plan = self._vision.plan(handle.facts, found.options)
            units = [partial(self._cutter.unit, found, digest) for digest in handle.digests]
            media.append(Media(handle, plan, tuple(map(namer.mm_hash, handle.digests)), units))
        return media

    def _inspect(
        self, part: MediaPart, given: bytes | str, options: Options, salt: bytes
    ) -> tuple[Source | Handle, Plan]:
        if part.is_handle:
            handle = Handle.read(str(given))
            self._check(handle.facts)
            return handle, self._vision.plan(handle.facts, capped(handle.options, self._limits))
        file = read_data_url(given) if isinstance(given, str) else given
        key = blake3(f"{part.kind} {options} {salt.hex()}\n".encode()).update(file).digest()
        if part.kind is Kind.VIDEO:
            facts = video_facts(file, self._limits)
        else:
            facts = Facts(Kind.IMAGE, *picture_size(file, self._limits.pixels))
        return Source(key, file, facts, options), self._vision.plan(facts, options)

    def _check(self, facts: Facts) -> None:
        """A handle is trusted no more than a header."""
        pixels = facts.width * facts.height
        if (
            facts.kind not in self._vision.markers
            or not 0 < facts.width <= pixels <= self._limits.pixels
        ):
            raise MediaError("the handle is for a file that this model cannot take")
        if facts.kind is Kind.VIDEO:
            check_video(facts, self._limits)

    async def _cut(self, source: Source) -> Handle:
        handle = self._memo.pop(source.key, None)
        self._metrics.media_files.labels("hit" if handle else "miss").inc()
        self._memo[source.key] = handle = handle or (await self._cutter.cut(source)).handle
        if len(self._memo) > MEMO_FILES:
            self._memo.popitem(last=False)
        return handle

    async def close(self) -> None:
        self._cutter.close()
        await self._fetcher.close()


def _is_outdated(found: Source | Handle, plan: Plan) -> bool:
    if not isinstance(found, Handle):
        return False
    return (found.size, len(found.digests)) != (plan.size, len(plan.units))


@contextlib.contextmanager
def _blaming(part: MediaPart) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise bad_media(part.field, error) from None
