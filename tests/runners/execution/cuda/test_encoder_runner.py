import pytest
import torch

from support import gpus
from support.hardware import ON_GPU
from triptych.runners.interface.media import UnitData


def arrivals(gpu):
    """What the device gets of five batches that are staged in two slots, behind a slow copy."""
    from triptych.runners.execution.cuda.encoder_runner import PinnedBufferRing

    ring = PinnedBufferRing(gpu, 2)
    if ON_GPU:
        with gpu.copy_stream():
            torch.cuda._sleep(1 << 30)
    staged = [ring.stage([UnitData(bytes([n]) * 6, (2, 3))] * 2) for n in range(1, 6)]
    for _, event in staged:
        event.wait()
    return [torch.stack(units).unique().tolist() for units, _ in staged]


def test_a_slot_waits_for_its_last_copy(gpu):
    assert arrivals(gpu) == [[1], [2], [3], [4], [5]]


@pytest.mark.skipif(ON_GPU, reason="it changes the stand-in")
def test_without_the_wait_a_batch_is_overwritten(gpu, monkeypatch):
    monkeypatch.setattr(gpus.Event, "synchronize", lambda _: None)
    assert arrivals(gpu) == [[5], [4], [5], [4], [5]]
