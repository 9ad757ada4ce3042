"""Cuts a request's media into units, and names each by its mm_hash."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from blake3 import blake3

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.runners.models.family import Family, UnitData
from triptych.services.gateway.admission import Ticket
from triptych.services.gateway.cutter import Cut, Cutter, Source
from triptych.services.gateway.data_urls import is_data_url, read_data_url
from triptych.services.gateway.errors import MediaError, RequestError, invalid, too_long
from triptych.services.gateway.fetcher import Fetcher
from triptych.services.gateway.images import picture_size
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.validation import ImagePart
from triptych.services.settings import Settings

MEMO_FILES = 8192  # About a kilobyte each.


@dataclass(frozen=True)
class Media:
    """One file of a request."""

    cut: Cut
    source: Source
    cutter: Cutter

    async def unit(self, mm_hash: bytes) -> UnitData:
        return (await self.cutter.cut(self.source)).units[mm_hash]


class MediaReader:
    def __init__(self, family: Family, settings: Settings, metrics: Metrics) -> None:
        self._family, self._limits, self._metrics = family, settings.limits, metrics
        self._fetcher, self._cutter = Fetcher(settings), Cutter(family, settings)
        self._memo: OrderedDict[bytes, Cut] = OrderedDict()  # So that no file is decoded twice.

    async def read(
        self, parts: Sequence[ImagePart], salt: bytes, context: int, ticket: Ticket
    ) -> list[Media]:
        """Checks every file's header against the limits before it decodes any."""
        if len(parts) > (most := self._limits.media):
            raise invalid("messages", f"{len(parts)} images are more than {most} (limits.media)")
        sources, tokens = [], 0
        for part in parts:
            with _blaming(part):
                file = part.source
                if isinstance(file, str) and not is_data_url(file):
                    file = await self._fetcher.fetch(file, ticket)
                source, size = await asyncio.to_thread(self._inspect, file, part.low_detail, salt)
            sources.append(source)
            if (tokens := tokens + size) > context:
                raise too_long(
                    f"the images up to {part.field} take {tokens} tokens, which exceeds "
                    f"the context length of {context}"
                )
        media = []
        for part, source in zip(parts, sources, strict=True):
            with _blaming(part):
                media.append(Media(await self._cut(source), source, self._cutter))
        return media

    def _inspect(self, given: bytes | str, low_detail: bool, salt: bytes) -> tuple[Source, int]:
        """Also returns its tokens. Turning a picture upright does not change their number."""
        vision, file = (
            self._family.vision,
            read_data_url(given) if isinstance(given, str) else given,
        )
        assert vision, "validation refuses pictures for a text-only model"
        width, height = picture_size(file, self._limits.pixels)
        placeholders = vision.expand(vision.layout(width, height, low_detail))
        key = blake3(file).digest() + bytes([low_detail]) + salt
        source = Source(key, file, low_detail, salt, width * height)
        return source, placeholders.count(vision.placeholder)

    async def _cut(self, source: Source) -> Cut:
        cut = self._memo.pop(source.key, None)
        self._metrics.media_files.labels("hit" if cut else "miss").inc()
        self._memo[source.key] = cut = cut or (await self._cutter.cut(source)).cut
        if len(self._memo) > MEMO_FILES:
            self._memo.popitem(last=False)
        return cut

    async def close(self) -> None:
        self._cutter.close()
        await self._fetcher.close()


@contextlib.contextmanager
def _blaming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise RequestError(ErrorDetail.REASON_INVALID_MEDIA, str(error), part.field) from None
