"""Narrow precisions against float32, on the pictures that are named.

Each answers from its own embeddings. A narrow one is fed float32's greedy answer, and agrees at
a position if its likeliest token is float32's.
"""

import argparse
from pathlib import Path

import torch

from support import steps, tiny
from support.processes import SMOLVLM
from triptych.runners.backends.cpu.selection import open_cpu_kernels, open_tower_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.interface.media import Modality
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import NewRequest
from triptych.runners.models.registry import open_model
from triptych.services.gateway.prompt.builder import PromptBuilder
from triptych.services.gateway.request.validation import ChatMessage, Conversation, MediaPart
from triptych.services.media.images import read_image
from triptych.services.runtime.machine import usable_cores
from triptych.services.tokenizer.tokenizer import Tokenizer

CONTEXT = 2048
CHAT = Conversation(
    [ChatMessage("user", (MediaPart("", Modality.IMAGE, b""), "Describe this image in detail."))]
)


class Model:
    def __init__(self, family, precision):
        kernels = open_cpu_kernels(usable_cores(), precision)
        self.encoder = EncoderRunner(family, open_tower_kernels(usable_cores(), precision))
        self.lm = LmRunner(family, kernels, RunnerConfig(1, CONTEXT, CONTEXT))

    def embed(self, units):
        return torch.stack([self.encoder.encode([unit])[0] for unit in units])

    def answer(self, prompt, embeddings, length, forced=None, end=None):
        media = dict(zip((u.mm_hash for u in prompt.items[0].units), embeddings, strict=True))
        steps.start(
            self.lm, NewRequest(tuple(prompt.tokens), SamplingParams(), tuple(prompt.items))
        )
        chosen = [steps.step(self.lm, range(len(prompt.tokens)), embeddings=media)[0].id]
        while len(chosen) < length and end not in chosen:
            fed = (forced or chosen)[len(chosen) - 1]
            start = len(prompt.tokens) + len(chosen) - 1
            chosen.append(steps.step(self.lm, range(start, start + 1), [fed])[0].id)
        return chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--precisions", default="int16,int8")
    parser.add_argument("--low", action="store_true", help="low detail")
    options = parser.parse_args()
    family = open_model(SMOLVLM)
    builder = PromptBuilder(family, Tokenizer(family.checkpoint))
    end = family.checkpoint.read_json("generation_config.json")["eos_token_id"]
    wide = Model(family, "float32")
    narrow = {name: Model(family, name) for name in options.precisions.split(",")}

    def report(name, cosines, agreed):
        print(
            f"{name:30} cosine {cosines.mean():.6f} mean, {cosines.min():.6f} worst; "
            f"{sum(agreed)} of {len(agreed)} tokens agree",
            flush=True,
        )

    cosines = {name: [] for name in narrow}
    agreed = {name: [] for name in narrow}
    for path in options.pictures:
        picture = read_image(path.read_bytes())
        plan, units = (f(family.processor, picture, options.low) for f in (tiny.plan, tiny.units))
        prompt = builder.write(CHAT, [(plan, [bytes([i]) for i in range(len(units))])])
        exact = wide.embed(units)
        expected = wide.answer(prompt, exact, 96, end=end)
        for name, model in narrow.items():
            rough = model.embed(units)
            chosen = model.answer(prompt, rough, len(expected), forced=expected)
            own_cosines = torch.cosine_similarity(exact.double(), rough.double(), dim=-1).flatten()
            own_agreed = [a == b for a, b in zip(expected, chosen, strict=True)]
            report(f"{name} {path.name}", own_cosines, own_agreed)
            cosines[name].append(own_cosines)
            agreed[name] += own_agreed
    for name in narrow:
        report(name, torch.cat(cosines[name]), agreed[name])


if __name__ == "__main__":
    main()
