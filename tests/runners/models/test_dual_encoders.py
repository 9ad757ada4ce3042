"""The dual encoders' arithmetic on each back end, and what they refuse."""

import functools
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, strategies
from transformers.models.siglip2.image_processing_pil_siglip2 import (
    get_image_size_for_max_num_patches,
)

from support import gpus, tiny
from support.dual_encoders import CONTEXT, WRITERS, DualReference
from support.hardware import ON_GPU
from support.retrieval import update_json, write_modules
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.loading.lora import read_peft_adapter
from triptych.runners.models.pooling.units import make_text, pack_texts
from triptych.runners.models.registry import open_model

PICTURES = [tiny.picture(0), tiny.picture(1, 31, 90), tiny.picture(2, 5, 5)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: WRITERS[name](tmp_path_factory.mktemp("dual")))


def token_ids(name):
    rng = np.random.default_rng(0)
    if "clip" not in name:
        return rng.integers(0, 300, (3, CONTEXT)).tolist()
    texts = [[512, *rng.integers(0, 500, n).tolist(), 513] for n in (17, 0, CONTEXT - 2)]
    texts[0] += [513, 513]  # Padding, which must change nothing.
    return texts


def mixed_batch(family, name):
    """Its rows are a picture, two texts, two pictures and a text."""
    pictures = [tiny.units(family.processor, picture)[0] for picture in PICTURES]
    texts = [make_text(ids) for ids in token_ids(name)]
    return [pictures[0], pack_texts(texts[:2]), *pictures[1:], pack_texts(texts[2:])]


def expected(reference, name):
    pictures = reference.of_pictures(PICTURES)
    texts = reference.of_ids(token_ids(name))
    return np.concatenate([pictures[:1], texts[:2], pictures[1:], texts[2:]])


@pytest.mark.parametrize("name", ["clip", "older clip", "siglip", "naflex"])
def test_a_batch_of_pictures_and_texts_is_transformers(written, name):
    family = open_model(str(written(name)))
    units = mixed_batch(family, name)
    theirs = expected(DualReference(written(name)), name)
    runner = EncoderRunner(family, open_cpu_kernels(2, "float32"))
    together = torch.cat(runner.encode(units))
    assert np.allclose(together, theirs, atol=2e-5)
    assert torch.equal(torch.cat([runner.encode([unit])[0] for unit in units]), together)
    eager = EncoderRunner(family, EagerKernels(1))
    assert np.allclose(torch.cat(eager.encode(units)), theirs, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "naflex"])
def test_a_gpus_kernels(written, monkeypatch, name):
    from triptych.runners.backends.cuda import device
    from triptych.runners.backends.cuda.kernels import GpuKernels
    from triptych.runners.execution.cuda.encoder_runner import GpuEncoderRunner

    if not ON_GPU:
        gpus.stand_in(monkeypatch)
    family = open_model(str(written(name)))
    runner = GpuEncoderRunner(family, GpuKernels(device.open_gpu(), "float32"))
    ours = torch.cat(runner.encode(mixed_batch(family, name)[:2])).cpu()
    assert np.allclose(ours, expected(DualReference(written(name)), name)[:3], atol=1e-4)


def test_an_adapter_reaches_both_towers_and_their_last_blocks(written, tmp_path):
    reference = DualReference(written("clip"))
    targets = ["q_proj", "v_proj", "fc2", "text_projection"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(reference.model, config).save_pretrained(tmp_path)
    family = open_model(str(written("clip")))
    runner = EncoderRunner(family, open_cpu_kernels(2, "float32"))
    adapter = runner.load_lora(read_peft_adapter(str(tmp_path), family, 1 << 20)["encoder"])
    ours = torch.cat(runner.encode(mixed_batch(family, "clip"), adapter))
    assert np.allclose(ours, expected(reference, "clip"), atol=2e-5)


def test_naflex_gives_any_picture_transformers_size(written):
    processor = open_model(str(written("naflex"))).processor
    sides = strategies.integers(1, 20_000)

    @given(sides, sides, strategies.integers(1, 1024))
    def check(width, height, patches):
        facts = MediaMetadata(Modality.IMAGE, width, height)
        plan = processor.plan(facts, ProcessingOptions(max_pixels=16 * patches))
        assert plan.size[::-1] == get_image_size_for_max_num_patches(height, width, 4, patches)

    check()


def without_head(folder):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    update_json(folder, "config.json", vision_config=vision | {"vision_use_head": False})


def changed(file, **changes):
    return functools.partial(update_json, name=file, **changes)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("clip", changed("preprocessor_config.json", size=20), "tower's 24 by 24"),
        ("clip", changed("preprocessor_config.json", do_center_crop=False), "tower's 24 by 24"),
        ("clip", lambda folder: write_modules(folder, ["Transformer", "Dense"]), "Dense"),
        ("siglip", changed("config.json", architectures=["SiglipForImageClassification"]), "both"),
        ("siglip", without_head, "vision_use_head"),
    ],
)
def test_refusals(written, tmp_path, name, change, cause):
    folder = shutil.copytree(written(name), tmp_path / "model")
    change(folder)
    with pytest.raises(SetupError, match=cause):
        open_model(str(folder))
