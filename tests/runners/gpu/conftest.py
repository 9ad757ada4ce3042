import pytest

from support import gpus
from support.hardware import ON_GPU
from triptych.runners.gpu import device


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not ON_GPU:
        pytest.importorskip("triton", reason="Triton is for Linux")
        gpus.stand_in(monkeypatch)
    return device.open_gpu()
