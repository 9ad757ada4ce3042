"""Each precision's perplexity on the start of some text files."""

import argparse
import math
import statistics
from pathlib import Path

from support import steps
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import NewRequest
from triptych.runners.models.registry import open_model
from triptych.services.runtime.machine import usable_cores
from triptych.services.tokenizer.tokenizer import Tokenizer

TOKENS = 512


def logprobs(runner, tokens):
    params = SamplingParams(prompt_logprobs=0)
    steps.start(runner, NewRequest(tuple(tokens), params, wants_prompt_outputs=True))
    outputs = steps.step(runner, range(len(tokens)))[0].prompt_outputs
    return [token.logprob for token in outputs.logprobs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precisions", default="float32,int16,int8,int4")
    options = parser.parse_args()
    family = open_model(options.model)
    tokenizer = Tokenizer(family.checkpoint)
    texts = [tokenizer.encode(path.read_text())[:TOKENS] for path in options.files]
    for precision in options.precisions.split(","):
        kernels = open_cpu_kernels(usable_cores(), precision)
        runner = LmRunner(family, kernels, RunnerConfig(64, TOKENS, TOKENS))
        means = [statistics.mean(logprobs(runner, tokens)) for tokens in texts]
        each = ", ".join(f"{math.exp(-mean):.2f}" for mean in means)
        print(f"{precision:8} {math.exp(-statistics.mean(means)):.3f} ({each})", flush=True)


if __name__ == "__main__":
    main()
