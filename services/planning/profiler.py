"""Measures a model on this machine, through the services that would serve it."""

import asyncio
import base64
import contextlib
import io
import math
import random
import statistics
import time
import wave
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import psutil

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.request import BLOCK_TOKENS
from triptych.runners.interface.sampling import SamplingParams
from triptych.services.bench.client import BenchError, ChatClient, Part, picture_part
from triptych.services.bench.inputs import Inputs
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.topology import Device, PoolId, Role
from triptych.services.lm.sequence import Request, Sequence
from triptych.services.planning.profile import (
    VERSION,
    EncoderProfile,
    LmProfile,
    Profile,
    SampleFile,
)
from triptych.services.replica.launcher import LocalLauncher
from triptych.services.runtime.keys import API_KEY, bearer_metadata, client_key

# Each round has so many sequences at once, with prompts of so many tokens. The small ones come
# three times, with others between, since a busy host's speed wanders.
SMALL_ROUNDS = (*((1, tokens) for tokens in (8, 24, 48, 100, 256)), *((n, 16) for n in (2, 4, 8)))
ROUNDS = (
    *SMALL_ROUNDS,
    *((count, 16) for count in (16, 32, 64, 128, 256)),
    *SMALL_ROUNDS,
    *((1, 1024), (4, 512), (16, 1024), (64, 1024), (256, 1024), (1, 4096), (8, 4096), (1, 16384)),
    *SMALL_ROUNDS,
)
ROUND_SECONDS = 15  # A round that would take longer is left out, and plans say so if it matters.
DECODE_STEPS = 16
# The profiler stops sending a kind of file at the first of these two limits.
FILE_SECONDS = 8
FILE_REPEATS = 8

Report = Callable[[str, float], None]  # It takes what is being measured, and the share done.


def measure_profile(config: ClusterConfig, name: str, report: Report) -> Profile:
    """`config` is completed, with one LM pool that hosts any encoder. Raises SetupError."""
    report("Loading the model", 0)
    launcher = LocalLauncher(config)
    launcher.start()
    try:
        while not launcher.progress().settled:
            time.sleep(0.1)
        return asyncio.run(_Profiler(launcher, report).run(config, name))
    except BenchError as error:
        raise SetupError(f"the model could not be profiled: {error}") from None
    finally:
        launcher.stop(drain=False)


class _Profiler:
    """Gives sequences straight to the engine, since the gateway here shares its interpreter.
    Files go through the gateway, which alone knows what they become."""

    def __init__(self, launcher: LocalLauncher, report: Report) -> None:
        services: dict[Role, list[Any]] = {r.pool.role: r.services for r in launcher.replicas}
        [self._gateway] = services[Role.GATEWAY]
        self._lm = services[Role.LM][-1]
        self._encoder = services[Role.LM][0] if len(services[Role.LM]) > 1 else None
        self._report = report
        self._inputs = Inputs(0)
        self._info = self._gateway.gateway.model.info()

    async def run(self, config: ClusterConfig, name: str) -> Profile:
        pool = config.pools[PoolId("", Role.LM)]
        memory_mb = psutil.Process().memory_info().rss >> 20
        lm = await self._measure_lm(hands_off=pool.device is not Device.NEURON)
        url = f"http://{config.host}:{self._gateway.http_port}/v1/"
        headers = dict(bearer_metadata(client_key(API_KEY)))
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=900, trust_env=False
        ) as http:
            self._client = ChatClient(http, self._info.name)
            overheads = [await self._overhead() for _ in range(9)]
            media = await self._measure_encoder() if self._encoder else {}
        return Profile(
            version=VERSION,
            name=name,
            model=self._info.name,
            precision=config.models[0].precision,
            device=pool.device,
            tensor_parallel=pool.tensor_parallel,
            threads=self._lm.runner.threads,
            memory_mb=memory_mb,
            request_seconds=statistics.median(overheads),
            lm=lm,
            **media,
        )

    async def _measure_lm(self, hands_off: bool) -> LmProfile:
        runner = self._lm.runner
        times = self._lm.engine.stats.times
        pools = runner.page_pools() if hands_off else []
        block_bytes = sum(math.prod(pool.shape[1:]) * pool.dtype.itemsize for pool in pools[:1])

        def measured() -> LmProfile:
            return LmProfile(
                steps=times.samples(),
                kv_blocks=runner.kv_cache.blocks,
                max_sequences=runner.max_sequences,
                prefill_tokens=runner.prefill_tokens,
                prefill_tokens_beside_decodes=runner.prefill_tokens_beside_decodes,
                context_length=runner.context_length,
                kv_token_bytes=block_bytes / BLOCK_TOKENS,
            )

        await self._round(2, min(8, runner.context_length // 2))  # The first steps are slower.
        times.clear()
        for index, (count, tokens) in enumerate(ROUNDS):
            self._report(f"Timing {count} x {tokens} tokens", 0.1 + 0.6 * index / len(ROUNDS))
            if index:
                costs = measured().costs
                # The first sequences decode while the others are prefilled.
                steps = count * tokens // max(count, costs.prefill_tokens_beside_decodes)
                steps = DECODE_STEPS + (steps if count > 1 else 0)
                seconds = count * costs.prefill_seconds(tokens, 0)
                seconds += steps * costs.seconds(count / 2, count / 2, count * tokens / 2, 0)
                length = tokens + steps + BLOCK_TOKENS
                fits = count * length < 0.9 * runner.kv_cache.blocks * BLOCK_TOKENS
                fits &= length < runner.context_length and count <= runner.max_sequences
                if seconds > ROUND_SECONDS or not fits:
                    continue
            await self._round(count, tokens)
        return measured()

    async def _round(self, count: int, tokens: int) -> None:
        running = self._lm.scheduler.sequences
        with self._decoding(count, tokens) as sequences:
            await asyncio.sleep(0.02)
            while any(s.num_generated_tokens < DECODE_STEPS and s.id in running for s in sequences):
                await asyncio.sleep(0.02)
        while running:
            await asyncio.sleep(0.02)

    @contextlib.contextmanager
    def _decoding(self, count: int, tokens: int) -> Iterator[list[Sequence]]:
        words = range(self._info.vocabulary_size)
        request = Request(SamplingParams(), max_length=self._lm.runner.context_length)
        prompts = (self._inputs.random.choices(words, k=tokens) for _ in range(count))
        sequences = [Sequence(prompt, request) for prompt in prompts]
        for sequence in sequences:
            self._lm.engine.add(sequence)
        try:
            yield sequences
        finally:
            for sequence in sequences:
                self._lm.engine.remove(sequence)

    async def _overhead(self) -> float:
        """The time of a short request outside its one step."""
        stats = self._lm.engine.stats
        before = stats.prefill_seconds
        seconds = await self._ask([self._inputs.words(4)])
        return float(max(0, seconds - (stats.prefill_seconds - before)))

    async def _preparation(self, detail: str) -> float:
        """The time of a request with a file before it is encoded, and outside the gateway."""
        seconds = await self._ask([self._file(detail), self._inputs.words(4)])
        stages = self._entry["stages"]
        starts = [start for name, _, start, *_ in stages if name == "encode"]
        starts = starts or [start for name, _, start, *_ in stages if name == "prefill"]
        # The encoder's steps include this much of the file's decoding.
        decoding = sum(working for name, *_, working in stages if name == "read")
        before = min(starts) - decoding / self._lm.runner.threads
        return float(max(0, seconds - self._entry["seconds"]) + max(0, before))

    async def _ask(self, parts: list[Part]) -> float:
        """Asks for one token, keeps the gateway's log entry, and returns the client's wait."""
        recent = self._gateway.gateway.request_log.recent
        recent.clear()
        timing = await self._client.ask(parts, 1)
        while not recent:
            await asyncio.sleep(0.001)
        self._entry = recent[0]
        return timing.ended - timing.sent

    def _file(self, detail: str) -> Part:
        if "image" in self._info.modalities:
            return picture_part(self._inputs.photo(), detail)
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(random.randbytes(32_000 * (5 if detail == "low" else 30)))
        data = base64.b64encode(file.getvalue()).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}

    async def _measure_encoder(self) -> dict[str, Any]:
        assert self._encoder
        text_tokens = self._entry["prompt_tokens"]
        files: dict[str, SampleFile] = {}
        for done, detail in ((0.7, "low"), (0.8, "high")):
            self._report(f"Timing a file in {detail} detail", done)
            overheads: list[float] = []
            began = time.monotonic()
            try:
                while len(overheads) < FILE_REPEATS and time.monotonic() < began + FILE_SECONDS:
                    overheads.append(await self._preparation(detail))
            except BenchError:
                if not files:
                    raise
                break  # Only the smaller file fits the context.
            files[detail] = SampleFile(
                units=self._entry["media_units"],
                rows=self._entry["media_rows"],
                tokens=max(1, self._entry["prompt_tokens"] - text_tokens),
                prepare_seconds=statistics.median(overheads),
            )
        batch_units = self._encoder.runner.typical_batch_units
        if batch_units > 1:
            crowd = [self._file("low") for _ in range(min(32, 3 * batch_units))]
            await asyncio.gather(*(self._client.ask([file], 1) for file in crowd))
        encoder = EncoderProfile(steps=self._encoder.times.steps.samples(), batch_units=batch_units)
        self._report("Timing both at once", 0.9)
        return {"encoder": encoder, "files": files, "sharing": await self._sharing(encoder)}

    async def _sharing(self, alone: EncoderProfile) -> tuple[float, float]:
        """The encoder's and the LM's speeds while both run, as shares of their speeds alone."""
        assert self._encoder
        encoder = self._encoder
        tokens = 0
        seconds = 0.0
        encoder.times.steps.clear()
        with self._decoding(1, 8) as [stream]:
            await asyncio.sleep(1)
            began = time.monotonic()
            pace = self._lm.engine.stats.token_seconds
            busy = encoder.load().busy_seconds
            for _ in range(FILE_REPEATS):
                asking = asyncio.create_task(self._client.ask([self._file("low")], 1))
                while not asking.done():
                    length = len(stream.tokens)
                    since = time.monotonic()
                    was_encoding = encoder.busy()
                    await asyncio.sleep(0.02)
                    if was_encoding and encoder.busy():
                        tokens += len(stream.tokens) - length
                        seconds += time.monotonic() - since
                await asking
                if time.monotonic() > began + FILE_SECONDS:
                    break
        samples = encoder.times.steps.samples()
        busy = encoder.load().busy_seconds - busy
        batches = ((s.steps, [s.size[1] / s.size[0]] * round(s.size[0])) for s in samples)
        due = sum(steps * alone.costs.seconds(rows) for steps, rows in batches)
        encoding = min(1, max(0.05, due / busy))
        return encoding, min(1, max(0.05, tokens * pace / seconds if tokens else 1 - encoding))
