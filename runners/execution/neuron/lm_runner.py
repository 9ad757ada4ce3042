"""The LM runner for Neuron.

The SDK keeps each sequence's KV in a slot of its own, takes a prompt whole, and never mixes prefill
with decode. So a prompt's chunks only gather its embeddings, and the last one computes it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.backends.neuron import sdk
from triptych.runners.backends.neuron.compile_options import GLOBAL_TOP_K, CompileShape
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.neuron.inputs import INPUTS, Arguments, RequestState, TextInputs
from triptych.runners.execution.neuron.model_config import context_length, decoder_keys
from triptych.runners.execution.sampling import GREEDY_BELOW, sample_next
from triptych.runners.interface.request import (
    MediaItem,
    ModelOutput,
    SampledToken,
    ScheduledSequence,
    blocks_for,
)
from triptych.runners.interface.runner import Runner, RunnerConfig

GREEDY = (1.0, 1.0, 1.0)  # The SDK's top_k, top_p and temperature for greedy sampling.
# The SDK gives a logit of -3000 to tokens past top_k, so a higher temperature would let them in.
MAX_TEMPERATURE = 100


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
        settings = {row: _device_sampling_params(seq) for row, seq in by_row.items()}
        sampling_params = [settings.get(row) or GREEDY for row in range(len(slots))]
        output = self._forward(
            input_ids=torch.tensor(tokens, dtype=torch.int32),
            attention_mask=mask.int(),
            position_ids=torch.tensor(positions, dtype=torch.int32),
            seq_ids=torch.tensor(slots, dtype=torch.int32),
            sampling_params=torch.tensor(sampling_params, dtype=torch.float32),
            **extra_inputs,
        )
        self._calls += 1
        vocab_size = self.state.family.decoder.vocab_size  # The SDK may pad it.
        sampled = not output.tokens.is_floating_point()  # Otherwise they are the logits again.
        return {
            seq.sequence_id: SampledToken(int(output.tokens[row]))
            if sampled and settings[row]
            else sample_next(seq, output.logits[row].flatten()[:vocab_size].float().numpy())
            for row, seq in by_row.items()
        }


def _device_sampling_params(seq: ScheduledSequence) -> tuple[float, float, float] | None:
    """Returns top_k, top_p and temperature, or None if the host must sample this sequence."""
    params = seq.sampling_params
    assert params
    masked = seq.end < params.banned_until or seq.grammar_matcher or params.restricts_tokens
    if masked or params.has_penalties or params.logit_bias or params.top_logprobs is not None:
        return None
    if params.temperature < GREEDY_BELOW:
        return GREEDY
    if params.seeded or params.min_p or params.temperature > MAX_TEMPERATURE:
        return None
    # To the SDK, a top_k of 0 means a token sampled uniformly. Its top_p drops the token that
    # crosses the limit, which everyone else keeps.
    if params.top_p < 1 or not 0 < params.top_k <= GLOBAL_TOP_K:
        return None
    return params.top_k, 1.0, params.temperature
