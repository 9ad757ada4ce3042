"""Puts the pools of `triptych serve` on this host's GPUs, before any weights are downloaded."""

import contextlib
from dataclasses import dataclass

from triptych.runners.backends.cuda.driver import Driver, open_driver
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import FLOAT32_STATE
from triptych.runners.loading.shard import Shard
from triptych.runners.models import footprint as sizes
from triptych.services.cluster.device_choice import (
    GpuFaults,
    Say,
    find_driver,
    gpu_faults,
    with_gpu_precision,
)
from triptych.services.cluster.gpu_layout import (
    GIB,
    Footprint,
    PoolFlags,
    divide_gpus,
    gpu_shares,
    lay_out,
)
from triptych.services.cluster.preflight import check_model, default_pools, with_absolute_paths
from triptych.services.config.schema import ClusterConfig, ModelConfig
from triptych.services.config.topology import Device, Engine, Pool, PoolId, Role, Topology
from triptych.services.config.validation import about_model

LEAST_TOKENS = 1024
AMPLE_TOKENS = 8192
AMPLE_SEQUENCES = 4
DEGREES = (1, 2, 4, 8, 16)
# With one of these options, vLLM keeps less on a GPU than the checkpoint holds.
SHRINKING_ARGS = {"quantization", "cpu_offload_gb", "offload_group_size", "hf_overrides"}


@dataclass(frozen=True)
class GpuModel:
    """A model that will run on the GPUs."""

    config: ModelConfig
    family: ModelFamily
    faults: GpuFaults
    footprint: Footprint

    @property
    def generates(self) -> bool:
        return isinstance(self.family, DecoderFamily)

    @property
    def encodes_on_gpu(self) -> bool:
        return self.family.encoder_spec is not None and not self.faults.encoder


def fit_to_host(
    config: ClusterConfig, device: Device, flags: PoolFlags, say: Say, one_process: bool = False
) -> ClusterConfig:
    """Writes the pools of each model that will use GPUs. Raises SetupError if one cannot fit.

    Other models stay as they are, and `complete_config` gives them their pools.
    """
    if device not in (Device.AUTO, Device.GPU):
        return config
    driver = open_driver() if device is Device.GPU else find_driver(say)
    if not driver:
        # vLLM also runs on other makers' GPUs, which Ray finds.
        if device is Device.GPU and any(m.engine is not Engine.VLLM for m in config.models):
            raise SetupError("--device gpu: the NVIDIA driver is missing, or shows no GPU")
        return config
    models = _gpu_models(config, device, driver, say)
    if not models:
        return config
    fraction = min(model.config.gpu_memory_utilization or 1 for model in models)
    memory = max(1, min(driver.free_bytes(gpu, fraction) for gpu in driver.gpus))
    gpus = len(driver.gpus)
    written = [pool for model in models for pool in model.config.pools.values()]
    taken = sum(p.minimum * p.tensor_parallel for p in written if p.device is not Device.CPU)
    unwritten = [model for model in models if not model.config.pools]
    added = _default_pools(unwritten, flags, max(1, gpus - taken), memory, one_process)

    pools: dict[PoolId, Pool] = {}
    needs: dict[PoolId, int] = {}
    for model in models:
        own = model.config.pools or added[model.config.key]
        with about_model(model.config.key):
            for pool_id, pool in own.items():
                pools[pool_id] = _on_device(pool, model.faults, say)
                if pools[pool_id].device is Device.GPU:
                    needs[pool_id] = model.footprint.least(pool)
    if not _places_itself(config):
        pools |= _sharing({id_: pools[id_] for id_ in needs}, needs, gpus, memory, one_process)
    for pool_id, need in needs.items():
        _check_fit(pool_id, pools[pool_id], need, memory, driver, is_capped=fraction < 1)
    say(f"Using {driver}: {', '.join(_describe(id_, pools[id_]) for id_ in needs)}")

    fitted = {model.key: model for model in config.models}
    for model in models:
        own = {id_: pool for id_, pool in pools.items() if id_.model == model.config.key}
        fitted[model.config.key] = model.config.with_pools(own)
    return config.with_models(*fitted.values())


def _places_itself(config: ClusterConfig) -> bool:
    """Whether the config gives out the hardware, so that `auto` must not take a GPU from it."""
    workers = [pool for pool in config.pools.values() if pool.role.runs_model]
    return any(p.resources or p.device in (Device.GPU, Device.NEURON) for p in workers)


def _gpu_models(config: ClusterConfig, device: Device, driver: Driver, say: Say) -> list[GpuModel]:
    is_placed = _places_itself(config)
    models = []
    for model in config.models:
        if is_placed:
            model = model.without_auto_devices()
        devices = {pool.device for pool in model.pools.values()}
        if not devices and (device is Device.GPU or not is_placed):
            devices = {device}
        if devices.isdisjoint({Device.AUTO, Device.GPU}):
            continue
        faults = gpu_faults(driver, model)
        with about_model(model.key):
            if faults.lm and Device.GPU not in devices:
                say(f"warning: {model.name} uses the CPU, and not the {driver}: {faults.lm}")
                continue
            if faults.lm and not model.pools:
                raise SetupError(f"--device gpu: {faults.lm}")
            model = with_gpu_precision(model, driver)
            family = check_model(with_absolute_paths(model), download=False)
        models.append(GpuModel(model, family, faults, model_footprint(model, family)))
    if is_placed and not models and any(p.device is Device.AUTO for p in config.pools.values()):
        cause = "the config has `resources`, and no pool has `device: gpu`"
        say(f"warning: using the CPU, and not the {driver}: {cause}")
    return models


def model_footprint(model: ModelConfig, family: ModelFamily) -> Footprint:
    """Where a size cannot be known it is 0, so that no model is refused by a guess."""
    is_vllm = model.engine is Engine.VLLM
    scale = 2 if model.precision in FLOAT32_STATE else 1
    weights = sizes.loaded_bytes(family, scale)
    if not isinstance(family, DecoderFamily):
        return Footprint(encoder=weights.encoder)
    options = [model.engine_args, *(pool.engine_args or {} for pool in model.pools.values())]
    lm = 0 if is_vllm and any(SHRINKING_ARGS & each.keys() for each in options) else weights.lm
    decoder = family.decoder
    degrees = [1]
    if (is_vllm or family.tier == "native") and decoder.kv_heads:
        for degree in DEGREES[1:]:
            with contextlib.suppress(SetupError):
                Shard(0, degree).heads(decoder.heads, decoder.kv_heads)
                degrees.append(degree)
    # Our own LM keeps the embedding and the head on the first rank.
    table_bytes = decoder.vocab_size * decoder.hidden * sizes.VALUE_BYTES * scale
    unsharded = 0 if is_vllm else min(lm, 2 * table_bytes)

    def kv_bytes(tokens: int) -> int:
        try:
            return scale * sizes.sequence_bytes(family, min(tokens, decoder.max_positions))
        except (KeyError, TypeError):  # vLLM has kinds of layer whose state we cannot count.
            return 0

    longest = kv_bytes(model.context_length or 0)
    return Footprint(
        encoder=weights.encoder,
        sharded=lm - unsharded,
        unsharded=unsharded,
        least_kv=kv_bytes(min(LEAST_TOKENS, model.context_length or LEAST_TOKENS)),
        ample_kv=max(AMPLE_SEQUENCES * kv_bytes(AMPLE_TOKENS), longest),
        degrees=degrees,
    )


def _default_pools(
    models: list[GpuModel], flags: PoolFlags, gpus: int, memory: int, one_process: bool
) -> dict[str, dict[PoolId, Pool]]:
    """Divides the GPUs among models that have no pools. Returns each one's pools, by its key."""
    degrees = []
    least = []
    for model in models:
        room = gpus - (len(models) - 1)
        if model.encodes_on_gpu and flags.parts_encoders:
            room -= 1
        degree = flags.tensor_parallel or model.footprint.degree(
            memory, room // flags.least_lm_replicas
        )
        degrees.append(degree)
        least.append(degree * flags.least_lm_replicas if model.generates else 1)
    # An LM needs more GPUs sooner than a model that only embeds.
    any_generates = any(model.generates for model in models)
    steps = [int(model.generates == any_generates) for model in models]
    if len(models) > 1:
        steps = [step * degree for step, degree in zip(steps, degrees, strict=True)]
    # Replicas in one process all start on the first GPU, so more of them would gain nothing.
    counts = degrees if one_process else divide_gpus(steps, least, gpus)
    pools = {}
    for model, degree, count in zip(models, degrees, counts, strict=True):
        with about_model(model.config.key):
            own = _fill(model, flags, degree, count)
        pools[model.config.key] = {PoolId(model.config.key, p.role.value): p for p in own}
    return pools


def _fill(model: GpuModel, flags: PoolFlags, degree: int, gpus: int) -> list[Pool]:
    """The pools with which a model fills so many GPUs."""
    if not model.generates:
        encoders = flags.encoders or flags.replicas or gpus
        return default_pools(model.family, Topology.E_PD, encoders, Device.GPU, degree)
    layout = lay_out(flags, degree, gpus, model.encodes_on_gpu)
    prefills = layout.lm_replicas // 2
    replicas = {
        Role.LM: layout.lm_replicas,
        Role.PREFILL: prefills,
        Role.DECODE: layout.lm_replicas - prefills,
    }
    pools = []
    for pool in default_pools(model.family, layout.topology, layout.encoders, Device.GPU, degree):
        # An encoder pool may fall back to the CPU beside vLLM.
        own = (
            {"replicas": replicas[pool.role]} if pool.role in replicas else {"device": Device.AUTO}
        )
        pools.append(pool.model_copy(update=own))
    return pools


def _on_device(pool: Pool, faults: GpuFaults, say: Say) -> Pool:
    """Resolves `auto`. Raises SetupError if a pool must have a GPU that it cannot use."""
    fault = faults.of(pool)
    if fault and pool.device is Device.GPU:
        advice = "" if faults.lm or not pool.with_encoder else "; or use --topology e-pd"
        raise SetupError(f"the {pool.role} role cannot use a GPU: {fault}{advice}")
    if pool.device is not Device.AUTO:
        return pool
    if fault:
        say(f"warning: the {pool.role} role uses the CPU: {fault}")
    return pool.model_copy(update={"device": Device.CPU if fault else Device.GPU})


def _sharing(
    pools: dict[PoolId, Pool], needs: dict[PoolId, int], gpus: int, memory: int, one_process: bool
) -> dict[PoolId, Pool]:
    """Returns the pools that must share GPUs, with their shares."""
    if one_process:
        gpus = min(gpus, max((pool.tensor_parallel for pool in pools.values()), default=1))
    shares = gpu_shares(pools, needs, gpus, memory)
    return {
        id_: pools[id_].model_copy(update={"resources": {"GPU": share}})
        for id_, share in shares.items()
    }


def memory_share(pool: Pool) -> float:
    """The share of a GPU's memory that a replica has. An encoder's share only places it."""
    return 1 if pool.role is Role.ENCODER else min(1, pool.resources.get("GPU", 1))


def _check_fit(
    pool_id: PoolId, pool: Pool, need: int, memory: int, driver: Driver, is_capped: bool
) -> None:
    share = memory_share(pool)
    if need <= share * memory:
        return
    where = "a GPU" if pool.tensor_parallel == 1 else f"each of {pool.tensor_parallel} GPUs"
    cause = f"{need / GIB:.1f} GiB on {where}, and the fullest has {memory / GIB:.1f} GiB free"
    if is_capped:
        cause += " within gpu_memory_utilization"
    if share < 1:
        cause += f", of which it gets {share:.0%}"
    raise SetupError(
        f"the {pool_id} pool does not fit this host's {driver}: it needs {cause}. Serve a quantised"
        " checkpoint, choose GPUs with CUDA_VISIBLE_DEVICES, or pass --device cpu."
    )


def _describe(pool_id: PoolId, pool: Pool) -> str:
    gpus = pool.resources.get("GPU", pool.tensor_parallel)
    encoder = " with its encoder" if pool.with_encoder else ""
    return f"{pool.minimum} {pool_id}{encoder} ({gpus:.2g} GPU each)"


def share_local_gpus(config: ClusterConfig, given: ClusterConfig) -> ClusterConfig:
    """For a Ray that is joined: if this node has too few GPUs, the default pools share them.

    `given` is the config before it was completed. Other nodes' memory is unknown, so no fit is
    checked.
    """
    driver = open_driver()
    pools = {
        id_: pool
        for id_, pool in config.pools.items()
        if pool.device is Device.GPU and id_ not in given.pools
    }
    if not driver or any(pool.tensor_parallel > 1 for pool in pools.values()):
        return config
    shared = _sharing(pools, dict.fromkeys(pools, 1), len(driver.gpus), GIB, one_process=False)
    models = [
        model.with_pools({id_: shared.get(id_, pool) for id_, pool in model.pools.items()})
        for model in config.models
    ]
    return config.with_models(*models)
