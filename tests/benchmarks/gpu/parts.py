"""The benchmark's parts, the most telling first. Each measures Triptych before transformers."""

import itertools
import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gpu import baseline, checkpoints, limits, workloads
from benchmarks.gpu.cluster import cluster_of
from benchmarks.gpu.report import Report
from triptych.runners.backends.cuda import device as cuda

TOKENS, PICTURES = "tokens/s", "pictures/s"
BANDWIDTH_TARGET, PRODUCTS_TARGET, SAMPLING_TARGET, GOODPUT_TARGET = 0.8, 0.6, 0.9, 1.5


def decode(report, scale, device, folder):
    bandwidth = report.limit("bytes_per_second", limits.bytes_per_second(scale, device))
    cells = {
        f"decode_{streams}_streams_at_{context}": (streams, context)
        for context, streams in itertools.product(scale.contexts, scale.streams)
    }
    model = checkpoints.write_model(folder, scale, device)
    with report.attempt("triptych"), cluster_of(model, scale) as cluster:
        for name, (streams, context) in cells.items():
            with report.attempt(name):
                step = limits.step_bytes(scale, streams, context + scale.answer_tokens // 2)
                limit = "the bandwidth limit", streams * bandwidth / step
                rate = workloads.decode_rate(cluster, scale, streams, context)
                report.add(name, rate, TOKENS, limit, BANDWIDTH_TARGET)
    theirs = baseline.language_model(scale, device)
    for name, cell in cells.items():
        with report.attempt(name := f"transformers_{name}"):
            report.add(name, baseline.decode_rate(theirs, scale, *cell), TOKENS)


def prefill(report, scale, device, folder):
    flops = report.limit("flops_per_second", limits.flops_per_second(scale, device))
    tokens, limit = max(scale.contexts), "the rate of large products"
    model = checkpoints.write_model(folder, scale, device, sees=True)
    settings = {"encoders": 1, "kv_cache_mb": scale.kv_cache_mb}
    with report.attempt("triptych"), cluster_of(model, scale, **settings) as cluster:
        with report.attempt(name := "prefill"):
            most = tokens * flops / limits.prefill_flops(scale, tokens)
            rate = workloads.prefill_rate(cluster, scale, tokens)
            report.add(name, rate, TOKENS, (limit, most), PRODUCTS_TARGET)
        with report.attempt(name := "tower"):
            rate, picture_tokens = workloads.encode_rate(cluster, scale)
            most = flops / limits.tower_flops(scale, picture_tokens)
            report.add(name, rate, PICTURES, (limit, most), PRODUCTS_TARGET)
    with report.attempt(name := "transformers_prefill"):
        rate = baseline.prefill_rate(baseline.language_model(scale, device), scale, tokens)
        report.add(name, rate, TOKENS)
    with report.attempt(name := "transformers_tower"):
        report.add(name, baseline.encode_rate(model, scale, device), PICTURES)


def sampling(report, scale, device, folder):
    kinds = {
        "top_p": {"sampling": {"temperature": 0.7, "top_p": 0.9}},
        "grammar": {
            "sampling": {"ignore_eos": False},
            "constraint": {"json_schema": workloads.SCHEMA},
        },
        "adapter": {"model": "adapter"},
    }
    adapters = {"adapter": str(checkpoints.write_adapter(folder / "adapter", scale, device))}
    model = checkpoints.write_model(folder / "model", scale, device)
    with cluster_of(model, scale, adapters=adapters) as cluster:
        rate = partial(
            workloads.decode_rate, cluster, scale, max(scale.streams), min(scale.contexts)
        )
        report.add("greedy", greedy := rate(), TOKENS)
        for name, options in kinds.items():
            with report.attempt(name):
                report.add(name, rate(**options), TOKENS, ("greedy", greedy), SAMPLING_TARGET)


def _packed(targets, report, scale, device, folder):
    def rate(packing):
        model = checkpoints.write_model(folder / "model", scale, device, packing=packing)
        try:
            with cluster_of(model, scale) as cluster:
                return workloads.decode_rate(cluster, scale, 1, min(scale.contexts))
        finally:
            shutil.rmtree(model)

    report.add(scale.precision, plain := rate(None), TOKENS)
    for packing, target in targets.items():
        with report.attempt(packing):
            report.add(packing, rate(packing), TOKENS, (scale.precision, plain), target)


def pictures(report, scale, device, folder):
    model, epd = checkpoints.write_model(folder, scale, device, sees=True), None
    cluster = partial(cluster_of, model, scale, kv_cache_mb=scale.kv_cache_mb)
    with report.attempt(name := "goodput_epd"), cluster(with_encoder=True) as joined:
        epd = "epd", workloads.goodput(joined, scale)
        report.add(name, epd[1], "requests/s")
    with report.attempt(name := "goodput_e_pd"), cluster(encoders=scale.encoders) as apart:
        report.add(name, workloads.goodput(apart, scale), "requests/s", epd, GOODPUT_TARGET)


PARTS = {
    "decode": decode,
    "prefill": prefill,
    "sampling": sampling,
    "int4": partial(_packed, {"int4": 2}),
    "fp8": partial(_packed, {"fp8": 1.4, "fp8_blocks": 1.4}),
    "pictures": pictures,
}


def run_part(name, scale, output_folder):
    gpu = cuda.open_gpu()
    report = Report(name, scale, gpu.name, output_folder)
    with report.attempt(name), tempfile.TemporaryDirectory() as folder:
        PARTS[name](report, scale, gpu.device, Path(folder))
    report.finish()
    return report
