import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from triptych.connectors.transports.arena import PAGE_BYTES
from triptych.connectors.transports.heap import HostHeap

PAGES = 24


@given(st.lists(st.tuples(st.integers(1, 7 * PAGE_BYTES), st.integers(0, 9)), max_size=60))
def test_arrays_never_overlap_and_all_pages_come_back(steps):
    heap, held = HostHeap(PAGES * PAGE_BYTES, None), {}
    for size, place in steps:
        held[place] = heap.allocate(size)
        held[place][:] = place
        assert all((array == value).all() for value, array in held.items())
    held.clear()
    assert heap.reserve(PAGES * PAGE_BYTES).pages == range(PAGES)


def test_a_tensor_keeps_the_pages_of_the_array_that_it_is_a_view_of():
    heap = HostHeap(PAGE_BYTES, None)
    tensor = torch.from_numpy(np.frombuffer(heap.allocate(64)[8:], np.float32))[1:]
    assert heap.pages_of(heap.allocate(1)) is None
    del tensor
    assert heap.pages_of(heap.allocate(1)) == range(1)
