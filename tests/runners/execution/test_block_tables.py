"""The device's copy of a batch and a follower's stay right, though they get only the changes."""

import random

import numpy as np
import pytest

from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.execution.block_tables import BlockTables
from triptych.runners.execution.parallel.follower import _load_batch
from triptych.runners.execution.parallel.leader import serialize_batch
from triptych.runners.interface.request import BLOCK_TOKENS, ScheduledSequence, blocks_for


class CountingKernels(EagerKernels):
    def __init__(self):
        super().__init__(1)
        self.uploads = []

    def upload(self, tensor):
        self.uploads.append(tensor.numel())
        return tensor


def assert_holds(device_batch, seqs, padded):
    row = 0
    for index, seq in enumerate(seqs):
        span, table = (
            slice(row, row := row + len(seq.tokens)),
            seq.block_table[: blocks_for(seq.end)],
        )
        assert device_batch.positions[span].tolist() == list(range(seq.start, seq.end))
        assert device_batch.visible[span].tolist() == list(range(seq.start + 1, seq.end + 1))
        [first] = set(device_batch.table_starts[span].tolist())
        assert device_batch.tables[first:][: len(table)].tolist() == table
        assert device_batch.runs[2 * index :][:2].tolist() == [span.start, len(seq.tokens)]
    assert device_batch.positions[row:padded].tolist() == [-1] * (padded - row)
    assert device_batch.run_count == len(seqs) + padded - row


@pytest.mark.parametrize("seed", range(3))
def test_copies_follow_any_change_of_batch_and_tables(seed):
    chance, (leader, follower) = random.Random(seed), (PagedBatch(70, 3 * 40) for _ in range(2))
    tables, changes = BlockTables(leader, 3), leader.watch()
    copies = [DeviceBatch(batch, EagerKernels(1)) for batch in (leader, leader, follower)]
    last, seqs = {}, []  # Each sequence's last step, and the last step.
    for _ in range(120):
        if seqs and all(len(seq.tokens) == 1 for seq in seqs) and chance.random() < 0.7:
            seqs, lay_out = [seq.next_decode() for seq in seqs], tables.advance
        else:
            seqs, lay_out = [], tables.fill
            for number in chance.sample(range(5), chance.randint(1, 3)):
                start, table = (
                    (last[number].end, last[number].block_table) if number in last else (0, [])
                )
                if (
                    chance.random() < 0.2 or start > 400
                ):  # Preemption, prefix reuse or wrong drafts.
                    start = chance.randint(0, min(start, 300))
                    del table[start // BLOCK_TOKENS :]
                tokens = [0] * chance.choice([1, 1, 1, 20])
                seqs.append(ScheduledSequence(number, start, tokens, table, None))
                seqs[-1].unchanged_blocks = len(table)
        for seq in seqs:
            seq.block_table += chance.sample(
                range(9999), blocks_for(seq.end) - len(seq.block_table)
            )
            last[seq.sequence_id] = seq
        lay_out(seqs)
        rows = sum(len(seq.tokens) for seq in seqs)
        _load_batch(follower, rows, *serialize_batch(leader, rows, changes))
        for seq, (_, entries) in zip(seqs, follower.sequences, strict=True):
            assert follower.block_tables[entries].tolist() == seq.block_table
        for copy in chance.sample(copies, 2):  # Not every program runs in every step.
            copy.upload(rows, padded := rows + chance.choice([0, 0, 3]))
            assert_holds(copy, seqs, padded)


def test_what_a_decode_step_sends_does_not_grow_with_the_context():
    def sent(context):
        batch, kernels = PagedBatch(context, blocks_for(context) + 2), CountingKernels()
        tables, changes = BlockTables(batch, 1), batch.watch()
        layers = [DeviceBatch(batch, kernels) for _ in range(3)]  # As in the transformers tier.
        seq = ScheduledSequence(0, context - 1, [0], list(range(blocks_for(context) + 2)), None)
        for _ in range(2):
            kernels.uploads.clear()
            tables.fill([seq])
            for layer in layers:
                layer.upload(1, 1)
            _, to_followers, _ = serialize_batch(batch, 1, changes)
            seq = seq.next_decode()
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
