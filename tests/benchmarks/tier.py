"""Tokens a second over 16 streams: native, in the transformers tier, and by `generate`."""

import argparse
import statistics
import time

import torch
import transformers

from benchmarks.speculation import MODEL, TOPICS, new_text
from support.cluster import tokens_of
from support.processes import served

TURNS, TOKENS = 3, 48


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="float32")
    precision, requests = parser.parse_args().precision, new_text(TOPICS.split())
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    chats = [[{"role": "user", "content": r.messages[0].content[0].text}] for r in requests]
    inputs = transformers.AutoTokenizer.from_pretrained(
        MODEL, padding_side="left"
    ).apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )

    def generate():
        tokens = model.generate(
            **inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False
        )
        return tokens[:, -TOKENS:].tolist()

    def ask(cluster):
        for request in requests:  # A new salt, so that every prompt is computed as `generate` does.
            request.cache_salt = str(time.time_ns())
            request.sampling.min_tokens = request.sampling.max_tokens = TOKENS
        return list(map(tokens_of, cluster.together(requests)))

    flags = MODEL, "--no-ray", "--precision", precision, "--speculate", "off"
    with served(*flags) as native, served(*flags, "--model-impl", "transformers") as tier:
        ways = {"generate": generate, "tier": lambda: ask(tier), "native": lambda: ask(native)}
        rates, answers = {name: [] for name in ways}, {}
        for _ in range(TURNS):
            for name, way in ways.items():
                started = time.perf_counter()
                answers[name] = way()
                rates[name].append(len(requests) * TOKENS / (time.perf_counter() - started))
    for name, own in rates.items():
        same = sum(
            ours == theirs for ours, theirs in zip(answers[name], answers["generate"], strict=True)
        )
        spread = f"{min(own):.0f} to {max(own):.0f}"
        print(f"{name:9} {statistics.median(own):5.0f} tokens/s ({spread}); {same} as generate's")


if __name__ == "__main__":
    main()
