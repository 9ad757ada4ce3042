"""The device's copy of a batch and a follower's stay right, though they get only the changes."""

import itertools
import random

import numpy as np
import pytest

from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.execution.block_tables import BlockTables
from triptych.runners.execution.parallel.follower import _load_batch
from triptych.runners.execution.parallel.leader import serialize_batch
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request import BLOCK_TOKENS, blocks_for
from triptych.runners.interface.request_state import RequestState
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import NewRequest, TableEdit


class CountingKernels(EagerKernels):
    def __init__(self):
        super().__init__(1)
        self.uploads = []

    def upload(self, tensor):
        self.uploads.append(tensor.numel())
        return tensor


def new_request(number):
    return RequestState(number, NewRequest((), SamplingParams()))


def schedule(tables, request, start, end, numbers):
    """Gives a request new blocks from `start` on, as the scheduler and the runner would."""
    table = request.tables[KvKind.FULL]
    first = len(table) if start == request.end else start // BLOCK_TOKENS
    table[first:] = [next(numbers) for _ in range(first, blocks_for(end))]
    tables.edit(TableEdit(request.sequence_id, KvKind.FULL, first, table[first:]))
    request.start = start
    request.end = end


def assert_holds(device_batch, batch, padded):
    row = 0
    for index, request in enumerate(batch):
        positions = list(range(request.start, request.end))
        span = slice(row, row + len(positions))
        row = span.stop
        table = request.tables[KvKind.FULL]
        assert device_batch.positions[span].tolist() == positions
        assert device_batch.visible[span].tolist() == [position + 1 for position in positions]
        [first] = set(device_batch.table_starts[span].tolist())
        assert device_batch.tables[first:][: len(table)].tolist() == table
        assert device_batch.runs[2 * index :][:2].tolist() == [span.start, len(positions)]
    assert device_batch.positions[row:padded].tolist() == [-1] * (padded - row)
    assert device_batch.run_count == len(batch) + padded - row


@pytest.mark.parametrize("seed", range(3))
def test_copies_follow_any_change_of_batch_and_tables(seed):
    chance = random.Random(seed)
    leader, follower = (PagedBatch(70, 3 * 40) for _ in range(2))
    tables = BlockTables(leader, KvKind.FULL, 3)
    changes = leader.watch()
    copies = [DeviceBatch(paged, EagerKernels(1)) for paged in (leader, leader, follower)]
    requests = list(map(new_request, range(5)))
    numbers = itertools.count()
    batch = []
    for _ in range(120):
        if batch and all(r.end - r.start == 1 for r in batch) and chance.random() < 0.7:
            for request in batch:
                schedule(tables, request, request.end, request.end + 1, numbers)
            leader.advance()
        else:
            batch = chance.sample(requests, chance.randint(1, 3))
            for request in batch:
                start = request.end
                if chance.random() < 0.2 or start > 400:  # Preemption, reuse or wrong drafts.
                    start = chance.randint(0, min(start, 300))
                schedule(tables, request, start, start + chance.choice([1, 1, 1, 20]), numbers)
            tables.fill(batch)
        rows = sum(request.end - request.start for request in batch)
        _load_batch(follower, rows, *serialize_batch(leader, rows, changes))
        for request, (_, entries) in zip(batch, follower.sequences, strict=True):
            assert follower.block_tables[entries].tolist() == request.tables[KvKind.FULL]
        for copy in chance.sample(copies, 2):  # Not every program runs in every step.
            padded = rows + chance.choice([0, 0, 3])
            copy.upload(rows, padded)
            assert_holds(copy, batch, padded)


def test_what_a_decode_step_sends_does_not_grow_with_the_context():
    def sent(context):
        paged = PagedBatch(context, blocks_for(context) + 2)
        kernels = CountingKernels()
        tables = BlockTables(paged, KvKind.FULL, 1)
        changes = paged.watch()
        layers = [DeviceBatch(paged, kernels) for _ in range(3)]  # As in the transformers tier.
        request = new_request(0)
        request.end = context - 1
        for start in (context - 1, context):
            kernels.uploads.clear()
            schedule(tables, request, start, start + 1, itertools.count())
            tables.fill([request])
            for layer in layers:
                layer.upload(1, 1)
            _, to_followers, _ = serialize_batch(paged, 1, changes)
        return kernels.uploads, [len(entries) for _, entries in to_followers]

    assert sent(32) == sent(8192) == ([2 * (5 + 1)], [4])


def test_a_table_that_is_a_tuple_is_written_only_when_it_moves():
    batch, first, second = PagedBatch(2, 9), (1, 2, 3), (4, 5)
    changes = batch.watch()

    def written(*tables):
        changes.clear()
        batch.fill(Segment(0, 1, table, range(BLOCK_TOKENS * len(table))) for table in tables)
        assert np.array_equal(batch.block_tables[: sum(map(len, tables))], sum(tables, ()))
        return sum(span.stop - span.start for span in changes)

    steps = [(first, second), (first, second), (first,), (second,), (first, second)]
    assert [written(*tables) for tables in steps] == [5, 0, 0, 2, 5]
