"""Calculates a model's steps on a GPU from its config and the GPU's data sheet.

A matrix product takes as long as reading its weights, or as its arithmetic if that is longer.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaProcessor,
    Modality,
    ProcessingOptions,
)
from triptych.runners.models.footprint import VALUE_BYTES, Parameter, list_parameters
from triptych.services.planning.costs import ROW_KNOTS
from triptych.services.planning.gpus import GpuSheet
from triptych.services.planning.profile import EncoderProfile, SampleFile

# All of these are assumptions, which no GPU has checked. docs/reference/planning.md lists them.
BANDWIDTH_SHARE = 0.75  # Of the data sheet's rates.
ARITHMETIC_SHARE = 0.5
LM_STEP_SECONDS = 0.001  # Launches and sampling.
ENCODER_BATCH_SECONDS = 0.005  # Launches, which no graph saves there.
ALL_REDUCE_SECONDS = 20e-6
PREPARE_SECONDS = 0.02

BATCH_PATCHES = 16_384  # What a GPU's encoder takes at once.
PHOTO_WIDTH = 640  # Of the sample photograph, which the profiler sends.
PHOTO_HEIGHT = 427
SOUND_SECONDS = {"low": 5, "high": 30}
UNIT_ROWS = (16, 64, 256, 1024, 4096, 16_384)

# The keys under which configs state each size.
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts")
TOWER_WIDTH = ("embed_dim", "hidden_size", "d_model")
TOWER_LAYERS = ("depth", "num_hidden_layers", "encoder_layers")

Detail = Literal["low", "high"]
LmStep = tuple[tuple[float, float, float, float], float, int]


@dataclass(frozen=True)
class Matrices:
    """Weights that each row is multiplied by, or by only a `used_share` of them."""

    values: int
    size: float  # In bytes.
    used_share: float = 1.0

    @classmethod
    def of(cls, parameters: list[Parameter], used_share: float = 1.0) -> "Matrices":
        values = sum(each.values for each in parameters)
        return cls(values, sum(each.size for each in parameters), used_share)

    def seconds(self, rows: float, gpu: GpuSheet) -> float:
        """Rows are taken to choose their experts at random."""
        read_share = 1 - (1 - self.used_share) ** rows
        return _seconds(gpu, self.size * read_share, 2 * rows * self.values * self.used_share)


class Roofline:
    """The work in one model's steps."""

    def __init__(self, family: DecoderFamily) -> None:
        self._decoder = family.decoder
        parameters = list_parameters(family)
        # An embedding table is only looked up.
        lm = [p for p in parameters if not p.in_encoder and "embed_tokens" not in p.name]
        layers = [p for p in lm if "lm_head" not in p.name]
        experts = _first(family.text_config, EXPERTS)
        chosen = _first(family.text_config, CHOSEN_EXPERTS) / experts if experts else 1
        self._head = Matrices.of([p for p in lm if "lm_head" in p.name])
        self._dense = Matrices.of([p for p in layers if ".experts." not in p.name])
        self._experts = Matrices.of([p for p in layers if ".experts." in p.name], chosen or 1)

        self.files: dict[Detail, SampleFile] = {}
        self._unit_patches = 0  # Of a unit of the sample, on average.
        if not family.processor:
            return
        details: tuple[Detail, ...] = ("low", "high")
        for detail in details:
            self.files[detail], patches = _sample_file(family.processor, detail)
            self._unit_patches = patches // self.files[detail].units
        kind = "vision" if Modality.IMAGE in family.processor.markers else "audio"
        other = "audio" if kind == "vision" else "vision"
        self._tower = Matrices.of([p for p in parameters if p.in_encoder and other not in p.name])
        tower = family.config.get(f"{kind}_config") or {}
        # Layers that attend only within small windows cost little.
        attending = len(tower.get("fullatt_block_indexes") or ()) or _first(tower, TOWER_LAYERS)
        self._flops_per_patch_pair = 4 * attending * _first(tower, TOWER_WIDTH)

    def lm_seconds(
        self, size: tuple[float, float, float, float], gpu: GpuSheet, degree: int, key_bytes: float
    ) -> float:
        """`size` is a StepSample's. `key_bytes` is the KV that one token has in all layers."""
        rows, sampled, decode_keys, prefill_keys = size
        decoder = self._decoder
        layers = self._dense.seconds(rows, gpu) + self._experts.seconds(rows, gpu)
        # Ranks that outnumber the KV heads each read a copy of one.
        reading = _seconds(gpu, decode_keys * key_bytes / min(degree, decoder.kv_heads), 0)
        # Each query head multiplies and adds once for each value of its KV head.
        key_flops = 2 * key_bytes / VALUE_BYTES * decoder.heads / decoder.kv_heads
        attending = _seconds(gpu, 0, prefill_keys * key_flops)
        head = self._head.seconds(sampled, gpu)  # It stays whole, on the first rank.
        seconds = LM_STEP_SECONDS + (layers + attending) / degree + reading + head
        if degree > 1:
            sent = 2 * (degree - 1) / degree * rows * decoder.hidden * VALUE_BYTES
            one_way = BANDWIDTH_SHARE * gpu.link_gb_per_second * 1e9 / 2
            seconds += 2 * decoder.layers * (ALL_REDUCE_SECONDS + sent / one_way)
        return seconds

    def lm_steps(
        self, gpu: GpuSheet, degree: int, key_bytes: float, most_rows: int, context: int
    ) -> list[LmStep]:
        """Steps that decode and steps that prefill, from which the cost model learns each price."""
        sizes: list[tuple[float, float, float, float]] = []
        for rows, keys in itertools.product((*ROW_KNOTS[:-1], most_rows), (0, context)):
            sizes += [(rows, 0, 0, rows * keys), (rows, 1, 0, rows * keys)]
            if rows < most_rows:
                sizes.append((rows, rows, rows * keys, 0))
        return [(size, self.lm_seconds(size, gpu, degree, key_bytes), 1) for size in sizes]

    def encoder(self, gpu: GpuSheet) -> EncoderProfile | None:
        if not self.files:
            return None
        sample = self.files["high"]
        patches_per_row = self._unit_patches * sample.units / sample.rows
        steps = []
        for rows in UNIT_ROWS:
            patches = rows * patches_per_row
            seconds = ENCODER_BATCH_SECONDS + self._tower.seconds(patches, gpu)
            seconds += _seconds(gpu, 0, self._flops_per_patch_pair * patches**2)
            steps.append(((1.0, float(rows), float(rows**2)), seconds, 1))
        return EncoderProfile(steps=steps, batch_units=max(1, BATCH_PATCHES // self._unit_patches))


def _seconds(gpu: GpuSheet, bytes_read: float, flops: float) -> float:
    reading = bytes_read / (BANDWIDTH_SHARE * gpu.memory_gb_per_second * 1e9)
    return max(reading, flops / (ARITHMETIC_SHARE * gpu.teraflops * 1e12))


def _first(config: dict[str, Any], keys: tuple[str, ...]) -> int:
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def _sample_file(processor: MediaProcessor, detail: Detail) -> tuple[SampleFile, int]:
    """What the profiler's picture or recording becomes, and its patches in the tower."""
    options = ProcessingOptions(low_detail=detail == "low")
    shapes: list[tuple[int, ...]]
    if Modality.IMAGE in processor.markers:
        plan = processor.plan(MediaMetadata(Modality.IMAGE, PHOTO_WIDTH, PHOTO_HEIGHT), options)
        picture = np.zeros((PHOTO_HEIGHT, PHOTO_WIDTH, 3), np.uint8)
        shapes = [unit.shape for unit in processor.split_into_units([picture], plan)]
    else:
        seconds = SOUND_SECONDS[detail]
        sound = MediaMetadata(Modality.AUDIO, 0, 0, seconds * processor.sampling_rate, seconds)
        plan = processor.plan(sound, options)
        shapes = [(samples, 2) for samples in plan.samples]
    file = SampleFile(
        units=len(plan.units),
        rows=sum(rows for _, _, rows in plan.units),
        tokens=plan.tokens,
        prepare_seconds=PREPARE_SECONDS,
    )
    return file, sum(map(processor.patches, shapes))
