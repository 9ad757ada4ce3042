"""The requests that the benchmark sends over gRPC, and how each kind is timed."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from benchmarks.gpu.limits import best_seconds
from support.cluster import question
from support.tiny import to_bytes
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.bench.inputs import SAMPLE_PHOTO

# No answer completes this, so every stream runs for as long as it is asked to.
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "done": {"type": "boolean"}},
    "required": ["name", "done"],
    "additionalProperties": False,
}
SCHEMA = json.dumps({"type": "array", "items": RECORD, "minItems": 200})
PLAIN_TOKENS = range(50, 300)


def prompt(tokens):
    return {"token_ids": random.choices(PLAIN_TOKENS, k=tokens)}


def step_seconds(generate, scale):
    """The time of a decode step. A run of two tokens gives the time to subtract for all else."""
    short, long = (
        best_seconds(lambda count=count: generate(count), scale.repeats)
        for count in (2, scale.answer_tokens)
    )
    return (long - short) / (scale.answer_tokens - 2)


def decode_rate(cluster, scale, streams, context, sampling=None, **fields):
    """Tokens a second. The run that warms up leaves the prompts in the prefix cache, so the streams
    of the others start together."""
    requests = [
        api.GenerateRequest(
            prompt=prompt(context), sampling=question(**sampling or {}).sampling, **fields
        )
        for _ in range(streams)
    ]

    def generate(count):
        for request in requests:
            request.sampling.max_tokens = count
        lengths = {response.usage.completion_tokens for response in cluster.together(requests)}
        assert lengths == {count}, f"answers had {lengths} tokens, not {count}"

    return streams / step_seconds(generate, scale)


def prefill_rate(cluster, scale, tokens):
    sampling = question(max_tokens=1).sampling
    requests = [
        api.GenerateRequest(prompt=prompt(tokens), sampling=sampling)
        for _ in range(1 + scale.repeats)
    ]
    return tokens / best_seconds(lambda: cluster.generate(requests.pop()), scale.repeats)


def photos(size, count):
    """JPEG files that differ. A request's own cache salt makes them new to every cache."""
    with Image.open(SAMPLE_PHOTO) as file:
        pixels = np.asarray(file.convert("RGB").resize(size))
    return [to_bytes(Image.fromarray(np.roll(pixels, 9 * n, 1)), "JPEG") for n in range(count)]


def encode_rate(cluster, scale):
    """Returns large pictures a second, and the tokens of one."""
    parts = [api.Part(image={"data": file}) for file in photos(scale.large_picture, 1)]
    responses = []

    def encode():
        salts = (uuid.uuid4().hex for _ in range(scale.large_pictures))
        requests = (api.EncodeRequest(content=parts, cache_salt=salt) for salt in salts)
        calls = list(map(cluster.inference.Encode.future, requests))
        responses[:] = [call.result() for call in calls]
        assert all(response.usage.encoded_units for response in responses), "a cache answered"

    seconds = best_seconds(encode, scale.repeats)
    return scale.large_pictures / seconds, responses[0].media[0].info.tokens


def goodput(cluster, scale):
    """Offers Poisson arrivals at rising rates, until most answers are late. Returns the most
    requests a second that met both bounds of the SLO."""
    files, tokens = photos(scale.picture, scale.pictures), scale.picture_answer_tokens

    def is_on_time(due):
        time.sleep(max(0, due - time.perf_counter()))
        request = question(*files, "Why?", cache_salt=uuid.uuid4().hex, max_tokens=tokens)
        times = [time.perf_counter() for _ in cluster.stream(request)]
        per_token = (times[-1] - times[0]) / (tokens - 1)
        return times[0] - due <= scale.slo_first_token and per_token <= scale.slo_per_token

    best = 0.0
    with ThreadPoolExecutor(1 + int(max(scale.rates) * scale.seconds_a_rate)) as threads:
        list(threads.map(is_on_time, [0] * scale.pictures))  # This compiles what is left to.
        for rate in scale.rates:
            # Given their number, Poisson arrivals are spread evenly at random.
            count, chance = round(rate * scale.seconds_a_rate), random.Random(rate)
            started = time.perf_counter()
            arrivals = sorted(
                started + chance.uniform(0, scale.seconds_a_rate) for _ in range(count)
            )
            good = sum(threads.map(is_on_time, arrivals))
            best = max(best, good / scale.seconds_a_rate)
            if good < count / 2:
                break
    return best
