"""Decoding on one GPU over gRPC, beside transformers and the bandwidth limit, in bfloat16.

The model has Qwen2.5-7B's shape and random weights, which take 15 GB in the temporary folder.
"""

import tempfile
import time

import torch
import transformers

from support import tiny
from support.cluster import local_cluster, question
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.backends.cuda import device

SHAPE = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
PROMPT, TOKENS, BATCHES, TARGET = 128, 256, (1, 16, 64), 0.8


def best_seconds(work):
    """Returns the fastest of three runs, after one that warms up."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def step_seconds(generate, tokens):
    """Returns the time of a decode step. A run of two tokens gives the prefill's to subtract."""
    return (best_seconds(lambda: generate(tokens)) - best_seconds(lambda: generate(2))) / (
        tokens - 2
    )


def main(shape=SHAPE, prompt=PROMPT, tokens=TOKENS, batches=BATCHES, precision="bfloat16"):
    gpu, config = device.open_gpu(), transformers.Qwen2Config(**shape)
    with gpu.device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, precision)
        )
    weights = 2 * (model.num_parameters() - model.get_input_embeddings().weight.numel())
    kv_width = config.hidden_size * config.num_key_value_heads // config.num_attention_heads
    kv = 2 * 2 * config.num_hidden_layers * kv_width * (prompt + tokens // 2)
    block = torch.ones(weights // 4, device=gpu.device)
    bandwidth = block.nbytes / best_seconds(lambda block=block: block.sum().item())
    print(f"{gpu.name} reads {bandwidth / 1e9:.0f} GB/s; a step reads {weights / 1e9:.1f} GB")
    prompts, theirs = torch.randint(50, 300, (max(batches), prompt)), {}
    for size in batches:

        def generate(count, model=model, ids=prompts[:size]):
            limits = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
            model.generate(ids.to(gpu.device), **limits, pad_token_id=0).tolist()

        theirs[size] = step_seconds(generate, tokens)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        del model, block, generate
        torch.cuda.empty_cache()
        settings = {"precision": precision, "kv_cache_mb": None, "log_requests": False}
        settings |= {"max_sequences": max(batches), "prefill_tokens": 16 * prompt}
        with local_cluster(folder, pools={"lm": {"device": "gpu"}}, **settings) as cluster:
            for size in batches:

                def ask(count, rows=prompts[:size]):
                    sampling = question(max_tokens=count).sampling
                    cluster.together(
                        api.GenerateRequest(prompt={"token_ids": ids}, sampling=sampling)
                        for ids in rows.tolist()
                    )

                ours, limit = step_seconds(ask, tokens), (weights + size * kv) / bandwidth
                print(
                    f"{size} streams: {size / ours:.0f} tokens/s, "
                    f"transformers {size / theirs[size]:.0f}; "
                    f"{limit / ours:.0%} of the bandwidth limit (target {TARGET:.0%})"
                )


if __name__ == "__main__":
    main()
