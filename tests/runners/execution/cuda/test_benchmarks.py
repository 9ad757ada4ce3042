"""The GPU's benchmarks run, at a tiny shape. Their figures mean nothing here."""

import json

import pytest
from benchmarks import host_step
from benchmarks.gpu.parts import PARTS, run_part
from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import Scale

from support.hardware import ON_GPU
from support.processes import ROOT

TINY = Scale(
    decoder={
        "vocab_size": 400,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
    tower={
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "fullatt_block_indexes": [0],
    },
    precision="float16",
    stand_in=not ON_GPU,
    repeats=1,
    product_side=16,
    streams=(2,),
    contexts=(3,),
    answer_tokens=5,
    group_size=16,
    lora_rank=2,
    large_picture=(56, 56),
    large_pictures=1,
    picture=(56, 56),
    pictures=1,
    picture_answer_tokens=2,
    encoders=1,
    kv_cache_mb=1,
    rates=(1,),
    seconds_a_rate=1,
    slo_first_token=600,
    slo_per_token=600,
)
RESULTS = {
    "decode": ["decode_2_streams_at_3", "transformers_decode_2_streams_at_3"],
    "prefill": ["prefill", "tower", "transformers_prefill", "transformers_tower"],
    "sampling": ["greedy", "top_p", "grammar", "adapter"],
    "int4": ["float16", "int4"],
    "fp8": ["float16", "fp8", "fp8_blocks"],
    "pictures": ["goodput_epd", "goodput_e_pd"],
}


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_each_part_runs(part, tmp_path):
    run_part(part, TINY, tmp_path)
    written = json.loads((tmp_path / f"gpu-{part}.json").read_text())
    assert (written["version"], written["complete"], written["errors"]) == (1, True, {})
    assert list(written["results"]) == RESULTS[part]


def test_make_names_every_part():
    assert f"GPU_BENCH_PARTS := {' '.join(PARTS)}\n" in (ROOT / "Makefile").read_text()


def test_a_failure_is_recorded_and_hides_nothing(tmp_path):
    report = Report("part", TINY, "none", tmp_path)
    with report.attempt("first"):
        raise MemoryError("too large")
    report.add("second", 3.0, "tokens/s", ("a limit", 4.0), 0.8)
    written = json.loads((tmp_path / "gpu-part.json").read_text())
    assert report.failed and written["errors"] == {"first": "MemoryError: too large"}
    assert (written["results"]["second"]["ratio"], written["complete"]) == (0.75, False)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="it runs on the stand-in")
@pytest.mark.parametrize("model", host_step.MODELS)
def test_the_host_step_benchmark_runs(model):
    rows = list(host_step.measure(model, streams=2, contexts=(32,), steps=40))
    assert len(rows) == 2 * len(host_step.WORKLOADS) and all(ms > 0 for *_, [ms] in rows)
