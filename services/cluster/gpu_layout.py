"""The arithmetic of fitting replicas to one host's GPUs: degrees, pools' sizes and shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.runners.interface.errors import SetupError
from triptych.services.config.topology import LM_ROLES, Pool, PoolId, Role, Topology

GIB = 2**30
PROCESS_BYTES = GIB  # The least that a replica needs for its context and activations.
WORKING_BYTES = 3 * GIB  # What it should have, for graphs, large batches and embeddings too.
USABLE_FRACTION = 0.9  # Neither engine fills a GPU.
GPUS_PER_ENCODER = 4
ENCODERS_SHARE = 0.2  # Of a GPU that encoders share with an LM, unless their weights need more.
MAX_ENCODERS_SHARE = 0.9


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes on GPUs."""

    encoder: int = 0
    sharded: int = 0  # The LM's weights that tensor parallelism divides.
    unsharded: int = 0  # Those that stay whole on the first rank.
    least_kv: int = 0  # With less, a replica is of no use.
    ample_kv: int = 0  # With less, the model is spread over more GPUs if there are any.
    degrees: Sequence[int] = (1,)  # The degrees of tensor parallelism that it allows, rising.

    def least(self, pool: Pool) -> int:
        """The memory without which a replica cannot run, on its fullest GPU."""
        kv = self.least_kv // pool.tensor_parallel if pool.role in LM_ROLES else 0
        return PROCESS_BYTES + self.weights(pool, pool.tensor_parallel) + kv

    def weights(self, pool: Pool, degree: int = 1) -> int:
        """A replica's weights, on the fullest of so many devices."""
        total = self.encoder if pool.role is Role.ENCODER or pool.with_encoder else 0
        if pool.role in LM_ROLES:
            total += self.unsharded + self.sharded // degree
        return total

    def degree(self, memory: int, most: int) -> int:
        """The lowest degree that leaves ample KV, or else the highest of up to `most`."""
        allowed = [degree for degree in self.degrees if degree <= most] or [1]
        whole = WORKING_BYTES + self.encoder + self.unsharded
        for degree in allowed:
            if whole + (self.sharded + self.ample_kv) / degree <= memory * USABLE_FRACTION:
                return degree
        return allowed[-1]


@dataclass(frozen=True)
class PoolFlags:
    """What the user has said of the default pools. None is left to the host's GPUs."""

    topology: Topology | None = None
    encoders: int | None = None
    tensor_parallel: int | None = None
    replicas: int | None = None  # Of each LM pool, or of the encoders of a model that only embeds.

    @property
    def stages(self) -> int:
        """The number of LM pools."""
        return 2 if self.topology in (Topology.E_P_D, Topology.EP_D) else 1

    @property
    def least_lm_replicas(self) -> int:
        return self.stages * (self.replicas or 1)

    @property
    def parts_encoders(self) -> bool:
        """Whether the user has asked for an encoder pool."""
        return bool(self.encoders) or self.topology in (Topology.E_PD, Topology.E_P_D)


@dataclass(frozen=True)
class Layout:
    topology: Topology
    encoders: int
    lm_replicas: int  # Of prefill and decode together, where those are apart.


def lay_out(flags: PoolFlags, degree: int, gpus: int, encodes_on_gpu: bool) -> Layout:
    """Fills the GPUs with one model's replicas. With too few, it gives each pool one replica."""
    layout = Layout(flags.topology or Topology.E_PD, flags.encoders or 1, flags.least_lm_replicas)
    left_over = gpus % degree
    # An encoder pool would then take the only LM replica's GPU, or a whole group of GPUs.
    is_tight = gpus == 1 or (degree > 1 and not left_over)
    if flags.replicas:
        is_tight = gpus <= layout.lm_replicas * degree
    if is_tight and encodes_on_gpu and not flags.topology and not flags.encoders:
        layout = replace(layout, topology=Topology.EPD)
    if encodes_on_gpu and layout.topology.startswith("e-"):
        wanted = max(1, gpus // GPUS_PER_ENCODER) if degree == 1 else left_over or degree
        encoders = flags.encoders or max(1, min(wanted, gpus - layout.lm_replicas * degree))
        layout = replace(layout, encoders=encoders)
        gpus -= encoders
    if flags.replicas:
        return layout
    return replace(layout, lm_replicas=max(flags.stages, gpus // degree))


def divide_gpus(steps: Sequence[int], least: Sequence[int], gpus: int) -> list[int]:
    """Gives each model its `least` GPUs, and then the rest in turn, by its step. 0 is no growth."""
    counts = list(least)
    while True:
        growing = [n for n, step in enumerate(steps) if 0 < step <= gpus - sum(counts)]
        if not growing:
            return counts
        chosen = min(growing, key=lambda n: counts[n] / least[n])
        counts[chosen] += steps[chosen]


def gpu_shares(
    pools: dict[PoolId, Pool], needs: dict[PoolId, int], gpus: int, memory: int
) -> dict[PoolId, float]:
    """Each replica's share of a GPU, for the pools that must share one.

    Ray starts replicas in any order, and puts a share on the fullest GPU that has room. These
    shares fit in every such order.
    """
    sizes = {id_: max(1, pool.minimum) for id_, pool in pools.items()}
    lms = [id_ for id_, pool in pools.items() if pool.role in LM_ROLES]
    encoders = [id_ for id_ in pools if id_ not in lms]
    lm_gpus = sum(sizes[id_] * pools[id_].tensor_parallel for id_ in lms)
    encoder_count = sum(sizes[id_] for id_ in encoders)
    if lm_gpus + encoder_count <= gpus:
        return {}
    if lm_gpus < gpus:
        return dict.fromkeys(encoders, _floor(1 / math.ceil(encoder_count / (gpus - lm_gpus))))
    if any(pools[id_].tensor_parallel > 1 for id_ in lms):
        cause = f"these pools need {lm_gpus + min(1, encoder_count)} GPUs, and there are {gpus}"
        advice = "--topology epd" if lm_gpus == gpus else "a lower --tensor-parallel"
        raise SetupError(f"{cause}; try {advice}, or --device cpu")

    # All encoders together fit beside the LM replicas of any one GPU.
    encoder_bytes = sum(sizes[id_] * needs[id_] for id_ in encoders)
    reserved = min(max(ENCODERS_SHARE, encoder_bytes / memory), MAX_ENCODERS_SHARE)
    shares = {id_: reserved * needs[id_] / encoder_bytes for id_ in encoders}
    rest = 1 - reserved if encoders else 1
    lm_bytes = sum(sizes[id_] * needs[id_] for id_ in lms)
    for id_ in lms:
        if gpus == 1:
            # Each gets what it needs, and an equal part of what remains.
            shares[id_] = (needs[id_] + max(0, rest * memory - lm_bytes) / lm_gpus) / memory
            shares[id_] *= min(1, rest * memory / lm_bytes)
        else:
            shares[id_] = rest / math.ceil(lm_gpus / gpus)
    return {id_: _floor(share) for id_, share in shares.items()}


def _floor(share: float) -> float:
    """Rounds down to Ray's resolution."""
    return max(1, math.floor(round(share * 10_000, 6))) / 10_000
