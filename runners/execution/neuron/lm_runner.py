"""The LM runner for Neuron.

The SDK keeps each sequence's KV in a slot of its own, takes a prompt whole, and never mixes prefill
with decode. So a prompt's chunks only gather its embeddings, and the last one computes it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.backends.neuron import sdk
from triptych.runners.backends.neuron.compile_options import CompileShape
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.neuron.inputs import INPUTS, Arguments, RequestState, TextInputs
from triptych.runners.execution.neuron.model_config import context_length, decoder_keys
from triptych.runners.execution.neuron.sampler import NeuronSampler
from triptych.runners.interface.request import (
    MediaItem,
    ModelOutput,
    SampledToken,
    ScheduledSequence,
    blocks_for,
)
from triptych.runners.interface.runner import Runner, RunnerConfig


class NeuronRunner(Runner):
    """Runs an LM that NxD Inference has compiled."""

    state: TextInputs
    keeps_snapshots, threads = False, 1

    def __init__(
        self, family: DecoderFamily, precision: str, config: RunnerConfig, degree: int
    ) -> None:
        self.max_sequences = self.state_slots = config.max_sequences
        length = context_length(family, config.context_length)
        self.context_length = self.prefill_tokens = self.prefill_tokens_beside_decodes = length
        # There are enough blocks that the slots always run out first.
        self.num_blocks = self.state_slots * (blocks_for(length) + 2)
        self._shape = CompileShape(self.state_slots, length, degree, getattr(torch, precision))
        self.state = INPUTS.get(family.model_type, TextInputs)(family, self._shape)
        self._forward, self._calls = sdk.load_model(family, self._shape, decoder_keys(family)), 0
        self._owners: dict[int, int] = {}  # The sequence in each slot.

    def progress(self) -> int:
        return self._calls

    def unsupported_reason(self, tokens: int, items: Sequence[MediaItem], lora: bool) -> str | None:
        if lora:
            return "a Neuron replica cannot apply an adapter"
        if tokens < 2:  # The SDK would take it for a decode step.
            return "on Neuron, a prompt needs at least two tokens"
        return self.state.unsupported_reason(items)

    def copy_state(self, source: int | None, target: int) -> None:
        self._owners.pop(target, None)

    def step(self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]) -> ModelOutput:
        decodes, prefills = [], []
        for seq in seqs:
            request = self.state.requests[seq.sequence_id]
            if self._owners.get(seq.state_slot) == seq.sequence_id:
                decodes.append(seq)
                continue
            hashes = (unit.mm_hash for item in request.items for unit in item.units)
            request.media |= {mm_hash: media[mm_hash] for mm_hash in hashes if mm_hash in media}
            prefills += [seq] if seq.sampling_params else []
        results = self._decode(decodes) if decodes else {}
        for seq in prefills:
            results |= self._prefill(seq)
        return results

    def _prefill(self, seq: ScheduledSequence) -> dict[int, SampledToken | Exception]:
        request, length = self.state.requests[seq.sequence_id], seq.end
        results = self._call(
            {0: seq},
            [seq.state_slot],
            tokens=[list(seq.history[:length])],
            positions=[list(range(length))],
            mask=torch.ones(1, length),
            extra_inputs=self.state.for_prefill(request, length),
        )
        request.media, request.length, self._owners[seq.state_slot] = {}, length, seq.sequence_id
        return results

    def _decode(self, seqs: list[ScheduledSequence]) -> dict[int, SampledToken | Exception]:
        """Decodes with a row for every slot. An idle row writes where its sequence will write next,
        or at position 1 if it has none: a position of 0 would make this a prefill."""
        idle, by_slot = RequestState((), length=1), {seq.state_slot: seq for seq in seqs}
        slots = range(self.state_slots)
        requests = [self.state.requests.get(self._owners.get(slot, -1), idle) for slot in slots]
        positions = [[request.length] for request in requests]
        results = self._call(
            by_slot,
            slots,
            tokens=[list(by_slot[slot].tokens) if slot in by_slot else [0] for slot in slots],
            positions=positions,
            mask=torch.arange(max(positions)[0]) < torch.tensor(positions),
            extra_inputs=self.state.for_decode(requests),
        )
        for seq in seqs:
            requests[seq.state_slot].length += 1
        return results

    def _call(
        self,
        by_row: dict[int, ScheduledSequence],
        slots: Sequence[int],
        tokens: list[list[int]],
        positions: list[list[int]],
        mask: Tensor,
        extra_inputs: Arguments,
    ) -> dict[int, SampledToken | Exception]:
        sampler = NeuronSampler(by_row, self.state.family.decoder.vocab_size)
        output = self._forward(
            input_ids=torch.tensor(tokens, dtype=torch.int32),
            attention_mask=mask.int(),
            position_ids=torch.tensor(positions, dtype=torch.int32),
            seq_ids=torch.tensor(slots, dtype=torch.int32),
            sampling_params=sampler.sdk_params(len(slots)),
            **extra_inputs,
        )
        self._calls += 1
        return sampler.results(output)
