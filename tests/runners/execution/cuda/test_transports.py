"""Reads between the GPU memory of two processes, which the stand-in cannot imitate."""

import numpy as np
import pytest

from support.hardware import ON_GPU
from support.transports import endpoint, exporter_process, gpu_memory, random_bytes, used
from triptych.connectors.transports.interface import Region

SIZE = 64 << 20


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("choice", "expected"), [("auto", "cuda-ipc"), ("tcp", "tcp")])
async def test_pages_move_between_processes(choice, expected):
    target, half = gpu_memory(SIZE), SIZE // 2
    with exporter_process(choice, SIZE, gpu_memory) as (_, offer):
        async with endpoint(choice) as reader:
            await reader.read(offer, target, [Region(0, half, half), Region(half, 0, half)], "kv")
            assert used(reader) == {expected}
    assert np.array_equal(target.read(0, SIZE), np.roll(random_bytes(SIZE), half))
