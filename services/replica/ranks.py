"""The processes of a tensor-parallel replica's other ranks. They live and die with its first."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, Protocol

from pydantic import BaseModel

from triptych.runners.interface.errors import SetupError
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool

if TYPE_CHECKING:
    from triptych.runners.backends.interface import Kernels
    from triptych.runners.execution.parallel.group import TensorParallelGroup

log = logging.getLogger(__name__)


class RankSpec(BaseModel):
    settings: Settings
    pool: Pool
    rank: int
    host: str  # With the port, where the ranks meet.
    port: int


class RankProcess(Protocol):
    def wait(self) -> object:
        """Blocks until it has ended, and returns how."""

    def kill(self) -> None: ...


def run_follower(spec: RankSpec, own_host: str, gpu_index: int) -> NoReturn:
    from triptych.runners.execution.family import DecoderFamily
    from triptych.runners.execution.parallel.follower import Follower
    from triptych.runners.execution.parallel.group import Rendezvous, TensorParallelGroup
    from triptych.runners.loading.shard import Shard
    from triptych.runners.models.registry import open_model
    from triptych.services.replica.devices import open_kernels

    family, kernels = (
        open_model(spec.settings.model),
        open_kernels(spec.settings, spec.pool, gpu_index),
    )
    assert isinstance(family, DecoderFamily)
    store, shard = Rendezvous.join(spec.host, spec.port), Shard(spec.rank, spec.pool.ranks)
    Follower(family, kernels, TensorParallelGroup(store, shard, own_host, kernels.device)).follow()


def start_process(spec: RankSpec) -> RankProcess:
    """On this machine, and on the GPU of its rank's number."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, process_group=0
    )
    assert process.stdin
    process.stdin.write(spec.model_dump_json().encode() + b"\n")
    process.stdin.flush()
    return process


class FollowerRanks:
    def __init__(
        self, settings: Settings, pool: Pool, start: Callable[[RankSpec], RankProcess]
    ) -> None:
        self._settings, self._pool, self._start = settings, pool, start
        self._running: Sequence[RankProcess] = ()
        self._ending = False

    def join(self, host: str, kernels: "Kernels") -> "TensorParallelGroup":
        from triptych.runners.execution.parallel.group import Rendezvous, TensorParallelGroup
        from triptych.runners.loading.shard import Shard

        if kernels.device.type == "cuda" and self._start is start_process:
            from triptych.runners.backends.cuda.device import gpu_count

            if (count := gpu_count()) < self._pool.ranks:
                raise SetupError(f"{self._pool.ranks} ranks need a GPU each, and there are {count}")
        rendezvous = Rendezvous(host)
        self._running = [
            self._start(
                RankSpec(
                    settings=self._settings,
                    pool=self._pool,
                    rank=rank,
                    host=host,
                    port=rendezvous.port,
                )
            )
            for rank in range(1, self._pool.ranks)
        ]
        for number, rank in enumerate(self._running, 1):
            threading.Thread(target=self._watch, args=(number, rank), daemon=True).start()
        return TensorParallelGroup(
            rendezvous.store, Shard(0, self._pool.ranks), host, kernels.device
        )

    def _watch(self, number: int, rank: RankProcess) -> None:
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

    spec = RankSpec.model_validate_json(sys.stdin.readline())
    threading.Thread(target=leave_with_leader, daemon=True).start()
    run_follower(spec, spec.host, gpu_index=spec.rank)


if __name__ == "__main__":
    _main()
