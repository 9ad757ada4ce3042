"""Triptych's engine, scheduler and runners, driven on one thread with no gateway in front."""

import json
import os
import time
from functools import partial

import numpy as np
import torch

from benchmarks.breadth import workloads
from benchmarks.breadth.tracing import Tracer
from triptych.runners.backends.cpu.selection import open_cpu_kernels, open_tower_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions, UnitData
from triptych.runners.interface.request import NO_END, MediaItem, Unit
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.loading.lora import read_peft_adapter
from triptych.runners.models.gemma.layers import SharedKvAttention
from triptych.runners.models.pooling.units import make_text
from triptych.runners.models.processing import to_unit
from triptych.runners.models.registry import open_model
from triptych.services.gateway.pipeline.texts import group_into_units
from triptych.services.lm import events
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.engine import Engine
from triptych.services.lm.scheduler import Scheduler
from triptych.services.lm.scheduler_config import SchedulerConfig
from triptych.services.lm.sequence import Request, Sequence
from triptych.services.tokenizer.grammars import GrammarCompiler

KV_BYTES = 2 << 30
ENCODER_CACHE_TOKENS = 1 << 15
ADAPTER_BYTES = 1 << 30
GRAMMAR = json.dumps({"grammars": [{"json_schema": workloads.SCHEMA}]})


class Triptych(workloads.Engine):
    def __init__(self, job):
        self._job = job
        self._family = open_model(job.folder, job.model_impl)
        self._tracer = Tracer(job.precision)
        self._details = {"work": {}, "profile": {}}
        if "tower" in job.figures or job.task != "generate":
            kernels = self._tracer.attach(open_tower_kernels(job.threads, job.precision))
            self._encoder = EncoderRunner(self._family, kernels)
        if job.generates and "one" in job.figures:
            kernels = self._tracer.attach(open_cpu_kernels(job.threads, job.precision))
            self._open_lm(kernels)
        self.label = f"Triptych's {kernels.name} kernels"

    def _open_lm(self, kernels):
        job = self._job
        family = self._family
        family.load_decoder = partial(_with_a_whole_last_layer, family.load_decoder)
        limits = {"context_length": job.context_length, "kv_bytes": KV_BYTES}
        runner = LmRunner(family, kernels, RunnerConfig(workloads.STREAMS, **limits))
        config = SchedulerConfig(
            runner.max_sequences, runner.prefill_tokens, runner.prefill_tokens_beside_decodes
        )
        scheduler = Scheduler(config, CacheManager(runner.kv_cache, ENCODER_CACHE_TOKENS))
        self._engine = Engine(runner, scheduler, self._deliver, lambda: None, time.monotonic)
        self._embeddings = {}
        self._adapter = None
        if job.has_adapter:
            parts = read_peft_adapter(job.adapter_folder, family, ADAPTER_BYTES)
            self._adapter = runner.load_lora(parts["lm"])
        if job.has_grammar:
            self._grammars = GrammarCompiler(family.checkpoint, family.decoder.vocab_size)
        if family.model_type == "mllama":
            self._tile = torch.randn(workloads.TILE_ROWS, family.embedding_width)

    def generate(self, prompts, sounds):
        engine = self._engine
        sounds = sounds or [None] * len(prompts)
        sequences = list(map(self._sequence, prompts, sounds))
        for sequence in sequences:
            engine.add(sequence)
        try:
            while True:
                assert engine.begin_step(), "the engine has nothing to run"
                engine.end_step()
                if all(sequence.num_generated_tokens for sequence in sequences):
                    assert len(engine.scheduler.running) == len(sequences), "a stream has ended"
                    yield
        finally:
            for sequence in sequences:
                engine.remove(sequence)

    def _sequence(self, prompt, sound):
        length = len(prompt)
        items = ()
        if sound is not None:
            items = (self._cross_item(*self._encoder.encode([_sound_unit(sound)])),)
        elif self._family.model_type == "mllama":
            items = (self._cross_item(self._tile, layout=(0, workloads.TILE_ROWS, 1)),)
        matcher = self._grammars.start(GRAMMAR, prompt, length) if self._job.has_grammar else None
        request = Request(
            SamplingParams(answer_start=length),
            max_length=length + workloads.ANSWER_TOKENS,
            items=items,
            grammar_matcher=matcher,
            adapter=self._adapter,
        )
        return Sequence(list(prompt), request)

    def _cross_item(self, embedding, layout=()):
        """Returns a new file that all of a sequence reads through cross-attention."""
        mm_hash = os.urandom(32)
        self._embeddings[mm_hash] = embedding
        return MediaItem((Unit(mm_hash, 0, NO_END, len(embedding)),), layout)

    def _deliver(self, news):
        for _, event in news:
            if isinstance(event, events.SequenceFailed):
                raise RuntimeError(event.cause)
            if isinstance(event, events.EmbeddingsNeeded):
                for unit in event.units:
                    self._engine.put_embedding(unit.mm_hash, self._embeddings.pop(unit.mm_hash))

    def tower(self, medium):
        if self._job.medium == "audio":
            return partial(self._encode_units, [_sound_unit(medium)])
        processor = self._family.processor
        plan = processor.plan(MediaMetadata(Modality.IMAGE, *medium.size), ProcessingOptions())
        return partial(self._encode_units, [*processor.split_into_units([np.array(medium)], plan)])

    def encode(self, inputs):
        if self._job.task == "pictures":
            self._encode_units(to_unit(np.asarray(picture)) for picture in inputs)
        else:
            self._encode_units(group_into_units(map(make_text, inputs)))

    def _encode_units(self, units):
        """Batches units up to the runner's budget, as the encoder service does."""
        encoder = self._encoder
        batch = []
        for unit in units:
            if batch and sum(map(encoder.patches, [*batch, unit])) > encoder.budget:
                encoder.encode(batch)
                batch = []
            batch.append(unit)
        encoder.encode(batch)

    def warm_up(self, figure, work):
        self._details["work"][figure] = self._tracer.count(work)

    def after_timing(self, figure, work):
        if self._job.profile:
            self._details["profile"][figure] = self._tracer.profile(work)

    def details(self):
        return self._details


def _with_a_whole_last_layer(load_decoder, weights):
    """Triptych runs the last MLP only for the rows that it samples. That saves a whole model a few
    percent of its prefill, but would save one of two layers over a third, so it is turned off.
    Gemma 4's layers that share KV are still skipped, as they are in the whole model."""
    layers, state = load_decoder(weights)
    sublayers = layers.sublayers
    sharing = (i for i, each in enumerate(sublayers) if type(each) is SharedKvAttention)
    sublayers[next(sharing, 0) - 1].row_local = False
    return layers, state


def _sound_unit(samples):
    return UnitData(samples.tobytes(), (len(samples), 2))
