import pytest
import torch

from support import tiny
from triptych.runners.backends.cpu.library import resolve_precision
from triptych.runners.backends.cpu.selection import open_tower_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import Precision
from triptych.runners.models.registry import open_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("TRIPTYCH_TOWER_KERNELS", "onednn")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "mllama"])
def test_a_tower_stays_close_to_float32_and_ignores_its_batch(family_model, name):
    family = open_model(str(family_model(name)[0]))
    units = [unit for seed in range(3) for unit in tiny.units(family.processor, tiny.picture(seed))]
    exact, rough = (EncoderRunner(family, open_tower_kernels(2, p)) for p in ("float32", "int8"))
    assert (exact.kernels.name == "onednn", rough.kernels.name) == (False, "onednn")
    together = rough.encode(units)
    cosines = torch.cosine_similarity(torch.cat(together), torch.cat(exact.encode(units)))
    assert 0.99 < cosines.mean() < 1
    assert torch.equal(rough.encode(units[-1:])[0], together[-1])


def test_auto_is_then_bfloat16_and_another_name_is_refused(monkeypatch):
    assert resolve_precision(Precision.AUTO) is Precision.BFLOAT16
    monkeypatch.setenv("TRIPTYCH_TOWER_KERNELS", "amx")
    with pytest.raises(SetupError, match="not onednn or native"):
        open_tower_kernels(1, "int8")
