"""The flags of `triptych serve`, against the parser of `vllm serve`."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest

from support.command_lines import config_of, serve_context, settings_of
from support.processes import served
from support.vllm_engine import VLLM_PYTHON
from triptych.runners.interface.errors import SetupError
from triptych.services.cli.vllm_command import given_flags
from triptych.services.cli.vllm_flags import FLAGS, Arity
from triptych.services.vllm.arguments import RESERVED

NARGS = {
    Arity.SWITCH: (0,),
    Arity.VALUE: (None,),
    Arity.OPTIONAL_VALUE: ("?",),
    Arity.LIST: ("+", "*"),
}
# vLLM has dropped these, and model cards still have them.
FORMER_FLAGS = {
    *("disable-log-requests", "disable-frontend-multiprocessing", "disable-mm-preprocessor-cache"),
    *("enable-reasoning", "guided-decoding-backend", "max-seq-len-to-capture", "swap-space"),
    *("num-scheduler-steps", "rope-scaling", "rope-theta", "task"),
}
LINE = """org/model --max_model_len 25.6k --max-num-batched-tokens 2K --served-model-name a org/b
    --limit-mm-per-prompt.image=3 --gpu-memory-util 0.5 --no-enable-prefix-caching --enforce-eager
    --kv-cache-dtype fp8 --cudagraph-capture-sizes 1 2 --cpu-offload-gb 1.5 -q None -ep
    --hf-overrides.a.b 1k --hf-overrides.a.c+ x,y --hf-overrides.d_e=text --block-size 32"""


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    output = tmp_path_factory.mktemp("parser") / "parser.json"
    script = Path(__file__).with_name("describe_parser.py")
    subprocess.run([VLLM_PYTHON, "-I", script, output, LINE], check=True, timeout=400)
    return json.loads(output.read_text())


def test_every_flag_is_taken_or_answered(vllm):
    found = set()
    for flag in vllm["flags"]:
        for spelling in set(flag["spellings"]) - {"-h", "--help", "--config", "--model"}:
            line = f"org/model {spelling} {'' if flag['nargs'] == 0 else 2}"
            names = given_flags(serve_context(line))  # Typer raises an error for an unknown flag.
            for name in names:
                assert f"--{name}" in flag["spellings"]
                assert flag["nargs"] in NARGS[FLAGS[name].arity], name
                found.add(name)
    assert FLAGS.keys() - found == FORMER_FLAGS


def test_a_refusal_is_one_line_that_names_its_flag():
    for name, flag in FLAGS.items():
        if flag.advice:
            spelling = f"--no-{name}" if flag.no_op_values == (True,) else f"--{name}"
            with pytest.raises(SetupError) as raised:
                config_of(f"org/model {spelling} {'' if flag.arity is Arity.SWITCH else 7}")
            assert str(raised.value) == f"{spelling}: {flag.advice}"


def test_the_engine_has_each_argument_that_it_is_given(vllm):
    passed = {name.replace("-", "_") for name, flag in FLAGS.items() if flag.is_engine_arg}
    assert passed - set(vllm["engine_args"]) == set()
    assert passed.isdisjoint(RESERVED)


def test_values_are_read_as_vllm_reads_them(vllm):
    [theirs] = vllm["parsed"]
    ours = settings_of(f"{LINE} --engine vllm")
    assert len(ours.engine_args) == 8
    assert ours.engine_args == {name: theirs[name] for name in ours.engine_args}
    assert ours.context_length == theirs["max_model_len"]
    assert ours.prefill_tokens == theirs["max_num_batched_tokens"]
    assert ours.names == theirs["served_model_name"]
    assert {"image": ours.limits.images} == theirs["limit_mm_per_prompt"]
    assert ours.gpu_memory_utilization == theirs["gpu_memory_utilization"]
    assert ours.prefix_cache == theirs["enable_prefix_caching"]


def test_a_recipes_flags_start_vllm(qwen3_vl):
    flags = """--no-ray --engine vllm --threads 1 --kv-cache-memory-bytes 64M --enforce-eager -O0
        --max-model-len 1K --gpu-memory-utilization 0.1 --limit-mm-per-prompt.video 0
        --mm-encoder-tp-mode data --enable-prefix-caching --trust-remote-code --block-size 32"""
    with served(qwen3_vl, "--engine-python", VLLM_PYTHON, *flags.split()) as cluster:
        body = {"prompt": list(range(10, 50)), "max_tokens": 1}
        for cached in (0, 32):
            reply = httpx.post(f"{cluster.url}/v1/completions", json=body, timeout=300).json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
