"""Embeds with a dual encoder, which takes each input as one picture or as one text."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.connectors import codec
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import EmbeddingProvider
from triptych.services.gateway.pipeline.media_loader import LoadedMedia
from triptych.services.gateway.pipeline.page_cache import MAX_PAGES
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.embedders.interface import refuse_mixed_input
from triptych.services.gateway.tasks.embedders.texts import TextEmbedder

Vector = NDArray[np.float32]


class DualEmbedder(TextEmbedder):
    """Texts go as any embedder's do. Pictures' vectors are cached here, since they are so small
    that a store would cost more than it holds."""

    def open(self) -> None:
        super().open()
        self._cached = OrderedDict[bytes, Vector]()  # By mm_hash, the least recently used first.

    def check(self, given: EmbedInput) -> None:
        refuse_mixed_input(given, self.info.name)
        files = given.conversation.files
        if files and files[0].is_handle:
            raise invalid(files[0].field, f"{self.info.name} takes no handles; send the file")

    async def embed(
        self, inputs: Sequence[EmbedInput], request: api.EmbedRequest, ctx: RequestContext
    ) -> Iterable[Vector]:
        texts = [given for given in inputs if not given.pages]
        if len(texts) == len(inputs):
            return await super().embed(inputs, request, ctx)
        # The texts go first, so that one which is refused costs no picture's encoding.
        of_texts = iter(await super().embed(texts, request, ctx) if texts else ())
        pages = [given.pages[0] for given in inputs if given.pages]
        of_pages = iter(await self._embed_pages(pages, ctx))
        return [next(of_pages if given.pages else of_texts) for given in inputs]

    async def _embed_pages(self, pages: Sequence[LoadedMedia], ctx: RequestContext) -> list[Vector]:
        ctx.result.usage.media_units = len(pages)
        ctx.result.usage.prompt_tokens += sum(page.plan.tokens for page in pages)
        hashes = [page.hashes[0] for page in pages]
        vectors = {mm_hash: self._cached[mm_hash] for mm_hash in hashes if mm_hash in self._cached}
        self.pipeline.metrics.reused_units.labels("gateway").inc(len(vectors))
        files = [(page.hashes, page.units) for page in pages]
        provider = EmbeddingProvider(self.pipeline.coordinator, files, ctx)
        missing = [mm_hash for mm_hash in hashes if mm_hash not in vectors]
        for mm_hash, entry in (await provider.encode_directly(missing)).items():
            vectors[mm_hash] = codec.decode_array(mm_hash, entry)[0]
        for mm_hash, vector in vectors.items():
            self._cached[mm_hash] = vector
            self._cached.move_to_end(mm_hash)
        while len(self._cached) > MAX_PAGES:
            self._cached.popitem(last=False)
        return [vectors[mm_hash] for mm_hash in hashes]
