"""The default cluster on Ray beside transformers' `generate`, in float32, turn by turn."""

import time

from support.cluster import question
from support.processes import SMOLVLM, served
from support.reference import Reference
from triptych.services.bench.inputs import Inputs

TOKENS = 64


def our_times(cluster, parts, tokens):
    request = question(*parts, max_tokens=tokens)
    sent = time.perf_counter()
    return [time.perf_counter() - sent for _ in cluster.stream(request)]


def their_times(reference, parts, tokens):
    sent, times = time.perf_counter(), []

    class Stopwatch:
        def put(self, _):
            times.append(time.perf_counter() - sent)

        def end(self):
            del times[0]  # The prompt is put first.

    inputs = reference.inputs([("user", parts)])
    limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    reference.model.generate(**inputs, **limits, do_sample=False, streamer=Stopwatch())
    return times


def main():
    inputs, reference = Inputs(time.time_ns()), Reference(SMOLVLM)
    with served(SMOLVLM, "--precision", "float32") as cluster:
        engines = {
            "triptych": lambda *request: our_times(cluster, *request),
            "transformers": lambda *request: their_times(reference, *request),
        }
        photo = [inputs.photo(), "Describe this picture."]
        first, rates = {}, {name: [] for name in engines}
        for name, run in engines.items():
            run([inputs.story()], 4)
            first[name] = run(photo, 1)[0]
        for story in (inputs.story() for _ in range(3)):
            for name, run in engines.items():
                times = run([story], TOKENS)
                rates[name].append((TOKENS - 1) / (times[-1] - times[0]))
    for name in engines:
        print(f"{name}: first token {first[name]:.1f} s, decoding {max(rates[name]):.1f} tokens/s")


if __name__ == "__main__":
    main()
