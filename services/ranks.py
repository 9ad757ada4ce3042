"""The processes of a tensor-parallel replica's other ranks. They live and die with its first."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, Protocol

from pydantic import BaseModel

from triptych.runners.errors import SetupError
from triptych.services.settings import Settings
from triptych.services.topology import Pool

if TYPE_CHECKING:
    from triptych.runners.kernels.interface import Kernels
    from triptych.runners.parallel.group import Group

log = logging.getLogger(__name__)


class Orders(BaseModel):
    settings: Settings
    pool: Pool
    rank: int
    host: str  # With the port, where the ranks meet.
    port: int


class Rank(Protocol):
    def wait(self) -> object:
        """Blocks until it has ended, and returns how."""

    def kill(self) -> None: ...


def follow(orders: Orders, own_host: str, gpu_index: int) -> NoReturn:
    from triptych.runners.models import open_model
    from triptych.runners.models.family import Generator
    from triptych.runners.parallel.follower import Follower
    from triptych.runners.parallel.group import Group, Meeting
    from triptych.runners.shard import Shard
    from triptych.services.devices import open_kernels

    family, kernels = (
        open_model(orders.settings.model),
        open_kernels(orders.settings, orders.pool, gpu_index),
    )
    assert isinstance(family, Generator)
    store, shard = Meeting.attend(orders.host, orders.port), Shard(orders.rank, orders.pool.ranks)
    Follower(family, kernels, Group(store, shard, own_host, kernels.device)).follow()


def start_process(orders: Orders) -> Rank:
    """On this machine, and on the GPU of its rank's number."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, process_group=0
    )
    assert process.stdin
    process.stdin.write(orders.model_dump_json().encode() + b"\n")
    process.stdin.flush()
    return process


class Ranks:
    def __init__(self, settings: Settings, pool: Pool, start: Callable[[Orders], Rank]) -> None:
        self._settings, self._pool, self._start = settings, pool, start
        self._running: Sequence[Rank] = ()
        self._ending = False

    def join(self, host: str, kernels: "Kernels") -> "Group":
        from triptych.runners.parallel.group import Group, Meeting
        from triptych.runners.shard import Shard

        if kernels.device.type == "cuda" and self._start is start_process:
            from triptych.runners.gpu.device import gpu_count

            if (count := gpu_count()) < self._pool.ranks:
                raise SetupError(f"{self._pool.ranks} ranks need a GPU each, and there are {count}")
        meeting = Meeting(host)
        self._running = [
            self._start(
                Orders(
                    settings=self._settings,
                    pool=self._pool,
                    rank=rank,
                    host=host,
                    port=meeting.port,
                )
            )
            for rank in range(1, self._pool.ranks)
        ]
        for number, rank in enumerate(self._running, 1):
            threading.Thread(target=self._watch, args=(number, rank), daemon=True).start()
        return Group(meeting.store, Shard(0, self._pool.ranks), host, kernels.device)

    def _watch(self, number: int, rank: Rank) -> None:
        how = rank.wait()
        if not self._ending:
            log.error(
                "Rank %d has ended (%s); exiting, so that its group is restarted.", number, how
            )
            os._exit(1)

    def end(self) -> None:
        self._ending = True
        for rank in self._running:
            rank.kill()


def _main() -> None:
    def leave_with_leader() -> None:
        os.read(0, 1)
        os._exit(0)

    orders = Orders.model_validate_json(sys.stdin.readline())
    threading.Thread(target=leave_with_leader, daemon=True).start()
    follow(orders, orders.host, gpu_index=orders.rank)


if __name__ == "__main__":
    _main()
