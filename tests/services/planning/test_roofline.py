"""The steps that are calculated for a GPU, against torch's own count of a model's arithmetic."""

import random
import re
from dataclasses import astuple, replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from support.full_size import LLAMA_8B_BYTES, LLAMA_8B_TOKEN_BYTES, write_llama
from support.processes import ROOT
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.footprint import sequence_bytes
from triptych.runners.models.registry import create_family
from triptych.services.bench.inputs import Inputs
from triptych.services.planning import roofline
from triptych.services.planning.costs import LmCosts
from triptych.services.planning.gpus import GPUS, GpuSheet
from triptych.services.planning.roofline import Roofline
from triptych.services.runtime.step_times import StepSample

# On these, a step's seconds are its arithmetic, or the bytes that it reads.
COUNTS_FLOPS = GpuSheet("flops", 1, 1e30, 1e-12 / roofline.ARITHMETIC_SHARE, 1)
COUNTS_BYTES = GpuSheet("bytes", 1, 1e-9 / roofline.BANDWIDTH_SHARE, 1e30, 1)


def family_of(folder):
    return create_family(Checkpoint(folder), "auto")


def counted_flops(run):
    """Attention is made of plain products, which torch counts."""
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_only, torch.no_grad(), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Roofline(family_of(write_llama(tmp_path_factory.mktemp("llama"))))


def test_the_lms_arithmetic_is_what_torch_counts(vision_model, reference):
    family = family_of(vision_model)
    tokens = torch.ones(1, 100, dtype=torch.long)
    counted = counted_flops(lambda: reference.model(input_ids=tokens))
    size = (100, 100, 0, 100 * 100)  # transformers computes the masked half of attention too.
    flops = Roofline(family).lm_seconds(size, COUNTS_FLOPS, 1, sequence_bytes(family, 1))
    assert flops == pytest.approx(counted, rel=0.02)


def test_the_sample_and_its_arithmetic_are_those_of_transformers(vision_model, reference):
    inputs = reference.inputs([("user", [Inputs(0).photo()])])
    model = Roofline(family_of(vision_model))
    file = model.files["high"]
    assert file.units == inputs["pixel_values"].shape[1] > model.files["low"].units
    assert file.tokens == (inputs["input_ids"] == reference.model.config.image_token_id).sum()
    counted = counted_flops(lambda: reference.model.get_image_features(inputs["pixel_values"]))
    costs = model.encoder(replace(COUNTS_FLOPS, teraflops=1e7 * COUNTS_FLOPS.teraflops)).costs
    flops = 1e7 * costs.seconds([file.rows / file.units] * file.units)
    # The projector is counted for each patch, though it runs on fewer rows.
    assert counted <= flops <= 1.5 * counted


def test_a_decode_reads_all_weights_but_the_embedding_table_and_its_kv(llama):
    read = llama.lm_seconds((1, 1, 1000, 0), COUNTS_BYTES, 1, LLAMA_8B_TOKEN_BYTES)
    table = 128_256 * 4096 * 2
    assert read == pytest.approx(LLAMA_8B_BYTES - table + 1000 * LLAMA_8B_TOKEN_BYTES)


def test_a_mixture_reads_only_the_experts_that_its_rows_choose(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 16}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 4096}
    transformers.Qwen3MoeConfig(**sizes, **experts).save_pretrained(tmp_path)
    model = Roofline(family_of(tmp_path))
    expert_bytes = 3 * 64 * 4096 * 2
    for rows, read in ((1, 8), (1000, 128)):
        size = (rows, 0, 0, 0)
        assert model.lm_seconds(size, COUNTS_BYTES, 1, 0) == pytest.approx(
            read * expert_bytes, 0.02
        )
        flops = model.lm_seconds(size, COUNTS_FLOPS, 1, 0)
        assert flops == pytest.approx(rows * 8 * expert_bytes, 0.02)


@pytest.mark.parametrize("degree", [1, 4])
@pytest.mark.parametrize("name", GPUS)
def test_the_cost_model_that_is_fitted_to_the_steps_follows_them(llama, name, degree):
    arguments = (GPUS[name], degree, LLAMA_8B_TOKEN_BYTES)
    steps = [StepSample(*step) for step in llama.lm_steps(*arguments, 2048, 8192)]
    costs = LmCosts.fit(steps, 1, 1, 1, 1)
    rng = random.Random(0)
    for _ in range(100):
        decodes = round(2 ** rng.uniform(0, 8))
        prompt = rng.choice([0, rng.randrange(2048)])
        size = (decodes + prompt, decodes, decodes * rng.randrange(4096), prompt**2 / 2)
        # It cuts the corner at which arithmetic overtakes reading, and so errs on the slow side.
        assert 0.9 < costs.seconds(*size) / llama.lm_seconds(size, *arguments) < 1.3


def test_the_docs_have_the_table():
    text = (ROOT / "docs/reference/planning.md").read_text()
    rows = re.findall(r"(?m)^\| `(\S+)` \|[^|]+\| (\d+) \| (\d+) \| (\d+) \| (\d+) \|$", text)
    assert rows == [tuple(map(str, astuple(sheet))) for sheet in GPUS.values()]
