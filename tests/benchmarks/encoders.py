"""One new photograph's first token, with one core an encoder, as the pool is scaled."""

import time

from support.cluster import question
from support.processes import SMOLVLM, served, triptych
from triptych.services.bench.inputs import Inputs


def main():
    inputs = Inputs(time.time_ns())
    with served(SMOLVLM, "--threads", 1) as cluster:
        for encoders in (1, 2, 1, 2):
            started = time.perf_counter()
            triptych("scale", "encoder", encoders, "--address", cluster.address, check=True)
            scaled, request = time.perf_counter(), question(inputs.photo(), max_tokens=1)
            sent = time.perf_counter()
            cluster.generate(request)
            print(f"{encoders} encoders: first token {time.perf_counter() - sent:.1f} s", end="")
            print(f", after {scaled - started:.1f} s of scaling", flush=True)


if __name__ == "__main__":
    main()
