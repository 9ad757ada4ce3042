"""The LM runner for CPUs."""

import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.errors import SetupError
from triptych.runners.kernels.interface import Kernels
from triptych.runners.kernels.paged import PagedBatch, PagedKv
from triptych.runners.layers.decoder import Decoder, DecoderWeights
from triptych.runners.models.family import Family
from triptych.runners.request import BLOCK_TOKENS, Chunk, Draw, Sampled, blocks_for
from triptych.runners.sampling import BadLogitsError, sample
from triptych.runners.weights import Weights

log = logging.getLogger(__name__)


class CpuRunner:
    def __init__(
        self,
        family: Family,
        kernels: Kernels,
        kv_bytes: Callable[[], int],
        max_rows: int,
        max_sequences: int,
        context_length: int | None = None,
    ) -> None:
        """`kv_bytes` is called once the weights are in memory."""
        config, source = family.decoder, Weights(family.checkpoint)
        weights = DecoderWeights(config, source, kernels)
        self.kernels, self.tensor_names = kernels, source.names_read

        wanted = context_length or config.max_positions
        shape = config.layers, config.kv_heads, config.head_dim
        most_blocks = max_sequences * blocks_for(wanted)
        self.blocks = min(kv_bytes() // PagedKv.block_bytes(*shape), most_blocks)
        if self.blocks < 1:
            raise SetupError("there is no memory left for KV after loading the weights")
        self.context_length = min(wanted, self.blocks * BLOCK_TOKENS)
        if self.context_length < wanted:
            message = "The context length is %d, not %d: KV memory holds no more (--kv-cache-mb)."
            log.warning(message, self.context_length, wanted)

        self.kv = PagedKv(self.blocks, *shape)
        self.state = family.model_state(weights, self.context_length)
        self._batch = PagedBatch(max_rows, most_blocks)
        self._positions = torch.from_numpy(self._batch.positions)
        self._decoder = Decoder(weights, kernels, self.kv, self._batch, max_sequences)
        self._warm_up()

    def _warm_up(self) -> None:
        """Pays for first-use costs, and finds faults, before any request does."""
        self.state.add_request(-1, [])
        [result] = self.step([Chunk(-1, 0, [0], [0], Draw(1.0, 0, 0.9, 0, 1))], {}).values()
        self.state.remove_request(-1)
        if isinstance(result, BadLogitsError):
            raise SetupError(str(result))

    def step(
        self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]
    ) -> dict[int, Sampled | BadLogitsError]:
        """Writes the chunks' KV. Returns a result, by sequence id, for each chunk with a draw."""
        # Decodes first: attention hands out its last rows first, and short pieces are best last.
        chunks = sorted(chunks, key=lambda chunk: len(chunk.tokens) > 1)
        rows = self._batch.fill((chunk.start, chunk.end, chunk.block_table) for chunk in chunks)
        self.state.fill_inputs(chunks, media, self._decoder.hidden[:rows])
        self.state.fill_rotation(self._positions[:rows], self._decoder.rotation[:rows])
        drawing = [
            (chunk, chunk.draw, span.stop - 1)
            for chunk, (span, _) in zip(chunks, self._batch.sequences, strict=True)
            if chunk.draw
        ]
        logits = self._decoder.forward(rows, [row for _, _, row in drawing]).numpy()
        results: dict[int, Sampled | BadLogitsError] = {}
        for (chunk, draw, _), row_logits in zip(drawing, logits, strict=True):
            try:
                results[chunk.sequence_id] = sample(row_logits, draw, chunk.end, chunk.history)
            except BadLogitsError as error:
                results[chunk.sequence_id] = error
        return results
