import json
import shutil

from support.guides import run_guide
from support.vllm_engine import VLLM_PYTHON, vllm_settings
from triptych.services.vllm.process import VERSION

# Nothing is installed: the new environment's programs stand for those of the tests' own vLLM.
STAND_INS = """
pip() {{ :; }}
python3() {{
  mkdir -p $3/bin
  printf '#!/bin/sh\\necho "pip $*"' > $3/bin/pip
  printf '#!/bin/sh\\nexec {python} "$@"' > $3/bin/python
  chmod +x $3/bin/*
}}
"""


def test_the_guide_for_a_gpu_runs_on_the_cpu(qwen3_vl, tmp_path):
    engine_args = json.dumps(vllm_settings()["engine_args"])
    flags = ["--engine-args", engine_args, "--threads", "1", "--kv-cache-mb", "256"]
    printed = run_guide(
        "docs/guides/gpu.md",
        tmp_path,
        models={"Qwen/Qwen3-VL-8B-Instruct": qwen3_vl},
        stand_ins=STAND_INS.format(python=shutil.which(VLLM_PYTHON)),
        serve_flags=[*flags, "--precision", "float32"],
    )
    assert f"pip install vllm=={VERSION}" in printed
    assert printed.index(" 1 of 1 units encoded") < printed.index(" 0 of 1 units encoded")
    assert '"object":"chat.completion"' in printed
