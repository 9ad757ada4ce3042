"""The LM runner for Neuron.

The SDK keeps each sequence's KV in a slot of its own, takes a prompt whole, and never mixes prefill
with decode. So a prompt's chunks only gather its embeddings, and the last one computes it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.backends.neuron import sdk
from triptych.runners.backends.neuron.compile_options import CompileShape
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.neuron.inputs import INPUTS, Arguments, NeuronRequest, TextInputs
from triptych.runners.execution.neuron.model_config import context_length, decoder_keys
from triptych.runners.execution.neuron.sampler import NeuronSampler
from triptych.runners.interface.kv_cache import KvCacheConfig, KvKind, RecurrentPool
from triptych.runners.interface.request import (
    MediaItem,
    ModelOutput,
    SampledToken,
    Unit,
    blocks_for,
)
from triptych.runners.interface.request_state import Requests, RequestState
from triptych.runners.interface.runner import Runner, RunnerConfig
from triptych.runners.interface.scheduler_output import SchedulerOutput

Results = dict[int, SampledToken | Exception]
IDLE = NeuronRequest(())  # Stands in for a request in a slot that has none.


class NeuronRunner(Runner):
    """Runs an LM that NxD Inference has compiled. To the scheduler, a slot is recurrent state."""

    threads = 1

    def __init__(
        self, family: DecoderFamily, precision: str, config: RunnerConfig, degree: int
    ) -> None:
        super().__init__()
        self.max_sequences = slots = config.max_sequences
        length = context_length(family, config.context_length)
        self.context_length = self.prefill_tokens = self.prefill_tokens_beside_decodes = length
        # There are enough blocks that the slots always run out first.
        self.kv_cache = KvCacheConfig(
            blocks=slots * (blocks_for(length) + 2),
            recurrent=RecurrentPool(slots, keeps_snapshots=False),
        )
        shape = CompileShape(slots, length, degree, getattr(torch, precision))
        self._inputs = INPUTS.get(family.model_type, TextInputs)(family, shape)
        self._forward = sdk.load_model(family, shape, decoder_keys(family))
        self._calls = 0
        self._owners: dict[int, int] = {}  # The id of the request whose KV each slot has.

    def progress(self) -> int:
        return self._calls

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        return self._inputs.embedding_shape(unit)

    def unsupported_reason(self, tokens: int, items: Sequence[MediaItem], lora: bool) -> str | None:
        if lora:
            return "a Neuron replica cannot apply an adapter"
        if tokens < 2:  # The SDK would take it for a decode step.
            return "on Neuron, a prompt needs at least two tokens"
        return self._inputs.unsupported_reason(items)

    def copy_state(self, source: int | None, target: int) -> None:
        self._owners.pop(target, None)

    def step(self, batch: Requests, scheduled: SchedulerOutput) -> ModelOutput:
        decodes = {}
        prefills = {}
        for request in batch:
            slot = request.tables[KvKind.RECURRENT][0]
            if self._owners.get(slot) == request.sequence_id:
                decodes[slot] = request
                continue
            request.model_state = request.model_state or NeuronRequest(request.items)
            request.model_state.media |= scheduled.embeddings
            if request.samples:
                prefills[slot] = request
        results = self._decode(decodes) if decodes else {}
        for slot, request in prefills.items():
            results |= self._prefill(slot, request)
        return results

    def _prefill(self, slot: int, request: RequestState) -> Results:
        length = request.end
        results = self._call(
            {0: request},
            [slot],
            tokens=[request.history],
            positions=[list(range(length))],
            mask=torch.ones(1, length),
            extra_inputs=self._inputs.for_prefill(request.model_state, length),
        )
        request.model_state = NeuronRequest(request.items, length=length)
        self._owners[slot] = request.sequence_id
        return results

    def _decode(self, by_slot: dict[int, RequestState]) -> Results:
        """Decodes with a row for every slot. An idle row writes where its request will next."""
        slots = range(self.max_sequences)
        owners = (self.requests.get(self._owners.get(slot, -1)) for slot in slots)
        states = [owner.model_state if owner and owner.model_state else IDLE for owner in owners]
        positions = [[state.length] for state in states]
        results = self._call(
            by_slot,
            slots,
            tokens=[by_slot[slot].history[-1:] if slot in by_slot else [0] for slot in slots],
            positions=positions,
            mask=torch.arange(max(positions)[0]) < torch.tensor(positions),
            extra_inputs=self._inputs.for_decode(states),
        )
        for request in by_slot.values():
            request.model_state.length += 1
        return results

    def _call(
        self,
        by_row: dict[int, RequestState],
        slots: Sequence[int],
        tokens: list[list[int]],
        positions: list[list[int]],
        mask: Tensor,
        extra_inputs: Arguments,
    ) -> Results:
        sampler = NeuronSampler(by_row, self._inputs.family.decoder.vocab_size)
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
