"""The LM runner for Neuron.

The SDK keeps each sequence's KV in a slot of its own, takes a prompt whole, and never mixes prefill
with decode. So a prompt's chunks only gather its embeddings, and the last one computes it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.models.family import Generator
from triptych.runners.neuron import sdk
from triptych.runners.neuron.inputs import INPUTS, Arguments, Request, TextInputs
from triptych.runners.request import Chunk, Item, Sampled, blocks_for
from triptych.runners.runner import Results, Runner, Wishes
from triptych.runners.sampling import GREEDY_BELOW, sample_after

CONTEXT_LENGTH = 4096  # Unless the operator says otherwise. Every slot has KV of this length.
GREEDY = (1.0, 1.0, 1.0)


class NeuronRunner(Runner):
    state: TextInputs
    keeps_snapshots, threads = False, 1

    def __init__(self, family: Generator, precision: str, wishes: Wishes, degree: int) -> None:
        self.slots = wishes.sequences
        self.context_length = wishes.context_length or min(
            CONTEXT_LENGTH, family.decoder.max_positions
        )
        self.blocks = self.slots * (blocks_for(self.context_length) + 2)  # Never the scarcer.
        self.prefill_tokens = self.prefill_tokens_beside_decodes = self.context_length
        self._shape = sdk.Shape(self.slots, self.context_length, degree, getattr(torch, precision))
        self.state = INPUTS.get(family.checkpoint.config["model_type"], TextInputs)(
            family, self._shape
        )
        self._forward, self._calls = sdk.load_model(family, self._shape), 0
        self._owners: dict[int, int] = {}  # The sequence in each slot.

    def progress(self) -> int:
        return self._calls

    def objection(self, tokens: int, items: Sequence[Item], adapted: bool) -> str | None:
        if adapted:
            return "a Neuron replica cannot apply an adapter"
        if tokens < 2:  # The SDK would take it for a decode step.
            return "on Neuron, a prompt needs at least two tokens"
        return self.state.objection(items)

    def copy_slot(self, source: int | None, target: int) -> None:
        self._owners.pop(target, None)

    def step(self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]) -> Results:
        decodes, prefills = [], []
        for chunk in chunks:
            request = self.state.requests[chunk.sequence_id]
            if self._owners.get(chunk.slot) == chunk.sequence_id:
                decodes.append(chunk)
                continue
            hashes = (unit.mm_hash for item in request.items for unit in item.units)
            request.media |= {mm_hash: media[mm_hash] for mm_hash in hashes if mm_hash in media}
            prefills += [chunk] if chunk.draw else []
        results = self._decode(decodes) if decodes else {}
        for chunk in prefills:
            results |= self._prefill(chunk)
        return results

    def _prefill(self, chunk: Chunk) -> dict[int, Sampled | Exception]:
        request, length = self.state.requests[chunk.sequence_id], chunk.end
        # The SDK pads to a bucket. One that would be full gets a column of padding from us, and so
        # becomes the next. It takes the logits at the largest position, so padding's is small.
        padding = int(length in self._shape.buckets)
        results = self._call(
            {0: chunk},
            [chunk.slot],
            tokens=[[*chunk.history[:length], *[0] * padding]],
            positions=[[*range(length), *[1] * padding]],
            mask=torch.arange(length + padding)[None] < length,
            more=self.state.for_prefill(request, length + padding),
        )
        request.media, request.length, self._owners[chunk.slot] = {}, length, chunk.sequence_id
        return results

    def _decode(self, chunks: list[Chunk]) -> dict[int, Sampled | Exception]:
        """Every slot has a row. An idle one writes where its sequence will write next, or at
        position 1 if it has none: a position of 0 would make this a prefill."""
        idle, by_slot = Request((), length=1), {chunk.slot: chunk for chunk in chunks}
        slots = range(self.slots)
        requests = [self.state.requests.get(self._owners.get(slot, -1), idle) for slot in slots]
        positions = [[request.length] for request in requests]
        results = self._call(
            by_slot,
            slots,
            tokens=[list(by_slot[slot].tokens) if slot in by_slot else [0] for slot in slots],
            positions=positions,
            mask=torch.arange(max(positions)[0]) < torch.tensor(positions),
            more=self.state.for_decode(requests),
        )
        for chunk in chunks:
            requests[chunk.slot].length += 1
        return results

    def _call(
        self,
        by_row: dict[int, Chunk],
        slots: Sequence[int],
        tokens: list[list[int]],
        positions: list[list[int]],
        mask: Tensor,
        more: Arguments,
    ) -> dict[int, Sampled | Exception]:
        settings = {row: _on_device(chunk) for row, chunk in by_row.items()}
        output = self._forward(
            input_ids=torch.tensor(tokens, dtype=torch.int32),
            attention_mask=mask.int(),
            position_ids=torch.tensor(positions, dtype=torch.int32),
            seq_ids=torch.tensor(slots, dtype=torch.int32),
            sampling_params=torch.tensor(
                [settings.get(row) or GREEDY for row in range(len(slots))]
            ),
            **more,
        )
        self._calls += 1
        vocabulary = self.state.family.decoder.vocabulary  # The SDK may pad it.
        sampled = not output.tokens.is_floating_point()  # Otherwise they are the logits again.
        return {
            chunk.sequence_id: Sampled(int(output.tokens[row]))
            if sampled and settings[row]
            else sample_after(chunk, output.logits[row].flatten()[:vocabulary].float().numpy())
            for row, chunk in by_row.items()
        }


def _on_device(chunk: Chunk) -> tuple[float, float, float] | None:
    """Its top_k, top_p and temperature; or None, if it needs more than the device can do."""
    draw = chunk.draw
    assert draw
    shaped = draw.penalises or draw.logit_bias or chunk.end < draw.barred_until or chunk.guide
    if shaped or draw.top_logprobs is not None:
        return None
    if draw.temperature < GREEDY_BELOW:
        return GREEDY
    # To the SDK, a top_k of 0 means a token drawn uniformly.
    if draw.seeded or draw.min_p or not 0 < draw.top_k <= sdk.GLOBAL_TOP_K:
        return None
    return draw.top_k, draw.top_p, draw.temperature
