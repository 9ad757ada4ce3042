"""Steps of one request, for tests and benchmarks that use a runner without a scheduler."""

from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request import blocks_for
from triptych.runners.interface.scheduler_output import SchedulerOutput, StateCopy, TableEdit


def start(runner, new_request):
    """Gives the runner a request with the id 0, and the first blocks and slot of its caches."""
    table = range(blocks_for(runner.context_length))
    edits = [TableEdit(0, KvKind.FULL, 0, table), TableEdit(0, KvKind.RECURRENT, 0, [0])]
    copies = [StateCopy(None, 0)] if runner.kv_cache.recurrent else []
    runner.update(
        SchedulerOutput(new_requests={0: new_request}, table_edits=edits, state_copies=copies)
    )


def step(runner, positions, new_tokens=(), **fields):
    """Appends `new_tokens` to that request, computes its positions, and returns the output."""
    tokens = [(0, token) for token in new_tokens]
    scheduled = SchedulerOutput(new_tokens=tokens, positions={0: positions}, **fields)
    runner.update(scheduled)
    return runner.execute(scheduled)
