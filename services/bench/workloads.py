"""The workloads of `triptych bench`. Each returns figures whose names end in their unit."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from triptych.services.bench.client import BenchError, ChatClient, Part, Timing, picture_part
from triptych.services.bench.inputs import Inputs

Figures = dict[str, float]

DESCRIBE = "Say what this picture shows."
STORY_TOKENS = 128


@dataclass(frozen=True)
class Traffic:
    """The open-loop workload's traffic, and what counts as a good answer in it."""

    rate: float
    requests: int
    picture_share: float
    detail: str
    answer_tokens: int
    slo_first_token: float
    slo_per_token: float


@dataclass(frozen=True)
class Run:
    """What a workload runs with: a client, inputs, the traffic and a progress bar."""

    client: ChatClient
    inputs: Inputs
    traffic: Traffic
    advance: Callable[[float], None]  # Moves the progress bar by a share of the workload.

    async def timed(self, share: float, parts: list[Part], tokens: int) -> Timing:
        try:
            return await self.client.ask(parts, tokens)
        finally:
            self.advance(share)


async def photo(run: Run) -> Figures:
    picture = picture_part(run.inputs.photo())
    prompts: dict[str, list[Part]] = {
        "photo_ttft_s": [picture, DESCRIBE],
        "followup_ttft_s": [picture, "Is it day or night? Say why."],
        "reuse_ttft_s": [run.inputs.words(12), picture, DESCRIBE],
    }
    return {name: (await run.timed(1 / 3, p, 16)).first_token for name, p in prompts.items()}


async def screen(run: Run) -> Figures:
    before, after = map(picture_part, run.inputs.screens())
    await run.timed(0.8, [before, DESCRIBE], 4)
    return {"screen_ttft_s": (await run.timed(0.2, [after, DESCRIBE], 4)).first_token}


async def decode(run: Run) -> Figures:
    alone = await run.timed(0.2, [run.inputs.story()], STORY_TOKENS)
    streams = [run.timed(0.05, [run.inputs.story()], STORY_TOKENS) for _ in range(16)]
    crowd = await asyncio.gather(*streams)
    seconds = max(t.ended for t in crowd) - min(t.sent for t in crowd)
    return {"decode_1_tok_s": 1 / alone.per_token, "decode_16_tok_s": 16 * STORY_TOKENS / seconds}


async def mixed(run: Run) -> Figures:
    """Four text streams run back to back while a new photograph is answered."""
    picture = picture_part(run.inputs.photo())
    silences: list[float] = []

    async def ask_later() -> Timing:
        await asyncio.sleep(1)
        return await run.timed(1, [picture, DESCRIBE], 4)

    async def keep_streaming() -> None:
        while not asking.done():
            timing = await run.client.ask([run.inputs.story()], STORY_TOKENS)
            silences.extend([timing.first_token, *timing.gaps])

    asking = asyncio.create_task(ask_later())
    await asyncio.gather(asking, *(keep_streaming() for _ in range(4)))
    return {"mixed_stall_s": max(silences), "mixed_photo_ttft_s": asking.result().first_token}


async def open_loop(run: Run) -> Figures:
    """Poisson arrivals that do not wait for answers. A failed request counts against goodput."""
    traffic = run.traffic
    inputs = run.inputs
    due = 0.0
    arrivals = []
    for index in range(traffic.requests):
        has_picture = int((index + 1) * traffic.picture_share) > int(index * traffic.picture_share)
        parts: list[Part] = [inputs.story()]
        if has_picture:
            parts = [picture_part(inputs.photo(), traffic.detail), DESCRIBE]
        arrivals.append((due, parts))
        due += inputs.random.expovariate(traffic.rate)

    async def send(delay: float, parts: list[Part]) -> Timing | BenchError:
        await asyncio.sleep(delay)
        try:
            return await run.timed(1 / traffic.requests, parts, traffic.answer_tokens)
        except BenchError as error:
            return error

    started = time.perf_counter()
    results = await asyncio.gather(*(send(*arrival) for arrival in arrivals))
    seconds = time.perf_counter() - started
    timings = [result for result in results if isinstance(result, Timing)]
    if not timings:
        raise BenchError(f"every request failed; the first: {results[0]}")
    on_time = [t for t in timings if t.first_token <= traffic.slo_first_token]
    good = sum(t.per_token <= traffic.slo_per_token for t in on_time)
    return {
        **_percentiles("open_ttft", [t.first_token for t in timings]),
        **_percentiles("open_itl", [gap for t in timings for gap in t.gaps] or [0.0]),
        "open_output_tok_s": sum(t.tokens for t in timings) / seconds,
        "open_goodput_req_s": good / seconds,
        "open_within_slo_share": good / traffic.requests,
        "open_failed_count": traffic.requests - len(timings),
    }


def _percentiles(name: str, values: list[float]) -> Figures:
    ranked = sorted(values)
    return {f"{name}_p{p}_s": ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 99)}


WORKLOADS: dict[str, Callable[[Run], Awaitable[Figures]]] = {
    "photo": photo,
    "screen": screen,
    "decode": decode,
    "mixed": mixed,
    "open": open_loop,
}
