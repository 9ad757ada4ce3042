"""What one replica of each pool needs, estimated from a config and its models' small files."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import Precision
from triptych.runners.loading import hub
from triptych.runners.models.registry import encoder_weight_names
from triptych.services.cluster import preflight
from triptych.services.cluster.gpu_layout import GIB, PROCESS_BYTES, WORKING_BYTES, Footprint
from triptych.services.cluster.host_fit import model_footprint
from triptych.services.config.schema import ClusterConfig, ModelConfig
from triptych.services.config.settings import Limits, Settings
from triptych.services.config.topology import LM_ROLES, Device, Engine, Pool, PoolId, Role, Topology
from triptych.services.config.validation import about_model
from triptych.services.replica.devices import KV_MEMORY_FRACTION
from triptych.services.runtime.family import preview_family

MIB = 2**20
# The host memory of a process without weights or caches, with Ray's own share.
CPU_PROCESS_BYTES = GIB
ACCELERATOR_PROCESS_BYTES = 3 * GIB  # An assumption, for CUDA's, Neuron's or vLLM's libraries.
# As the manual advises: a gateway's memory for each byte of `buffered_mb`, and a decoder's for
# each pixel.
BUFFER_COPIES = 3
PIXEL_BYTES = 12
# The bits that a CPU keeps of each weight of the LM's layers.
INTEGER_BITS = {Precision.INT8: 8, Precision.INT4: 4.5}


@dataclass(frozen=True)
class Need:
    """A number of bytes."""

    least: int  # With less, the replica cannot serve.
    ample: int  # With less, a flood of files can exhaust it, or its KV holds few requests.

    def __add__(self, other: "Need") -> "Need":
        return Need(self.least + other.least, self.ample + other.ample)


@dataclass(frozen=True)
class PoolNeeds:
    """Each is the cause, as text, where it cannot be known."""

    pool: Pool
    memory: Need | str  # Of the host, for all of the replica's ranks.
    gpu_memory: Need | str | None = None  # On its fullest GPU, if it has any.
    downloads: dict[Path, int] | str = field(default_factory=dict)  # Sizes, by path in the cache.
    precision: Precision | None = None  # What was taken for `auto`, where nodes may differ.


def pool_needs(config: ClusterConfig) -> dict[PoolId, PoolNeeds]:
    """Covers the pools that `triptych deploy` would add, too. Downloads no weights."""
    needs: dict[PoolId, PoolNeeds] = {}
    small_files: dict[Path, int] = {}
    shared_roles = {Role.GATEWAY}
    for written in config.models:
        with about_model(written.key):
            model = preflight.with_absolute_paths(written.without_auto_devices())
            family = preview_family(model)
            model = _completed(model, family)
            if preflight.stores_embeddings(config, family):
                shared_roles.add(Role.STORE)
            own_files = _small_files(model, family)
            small_files |= own_files
            for pool_id, pool in model.pools.items():
                settings = config.with_models(model).pool_settings(pool_id)
                weights = _weight_files(model, family, pool)
                downloads = weights if isinstance(weights, str) else own_files | weights
                own = replace(_worker_needs(model, family, pool, settings), downloads=downloads)
                if written.precision is Precision.AUTO and model.precision is Precision.FLOAT32:
                    own = replace(own, precision=model.precision)
                needs[pool_id] = own
    missing = sorted(shared_roles - {pool.role for pool in config.shared_pools.values()})
    shared = {PoolId("", role.value): Pool(role=role) for role in missing} | config.shared_pools
    store = CPU_PROCESS_BYTES + (config.store_mb or 0) * MIB
    return {
        pool_id: PoolNeeds(pool, _gateway_memory(config), downloads=small_files)
        if pool.role is Role.GATEWAY
        else PoolNeeds(pool, Need(store, store))
        for pool_id, pool in shared.items()
    } | needs


def decoding_bytes(limits: Limits) -> int:
    """The most that an encoder holds of files and their pixels."""
    return int(limits.buffered_mb * MIB) + PIXEL_BYTES * limits.pixels


def _completed(model: ModelConfig, family: ModelFamily) -> ModelConfig:
    """Gives a model its default pools, and the widest precision that its nodes might choose."""
    if not model.pools:
        pools = preflight.default_pools(family, Topology.E_PD, 1, Device.CPU, 1)
        model = model.with_pools({PoolId(model.key, pool.role.value): pool for pool in pools})
    if model.precision is Precision.AUTO:
        on_cpus = all(pool.device is Device.CPU for pool in model.pools.values())
        precision = Precision.FLOAT32 if on_cpus else Precision.BFLOAT16
        model = model.model_copy(update={"precision": precision})
    preflight.check_pools(model, family)
    preflight.check_stages(family, model.pools)
    return model


def _gateway_memory(config: ClusterConfig) -> Need:
    """Bodies that are being read have a buffer. Each model has one, and one for background work."""
    buffers_mb = config.limits.buffered_mb + sum(2 * m.limits.buffered_mb for m in config.models)
    return Need(CPU_PROCESS_BYTES, CPU_PROCESS_BYTES + int(BUFFER_COPIES * buffers_mb * MIB))


def _worker_needs(
    model: ModelConfig, family: ModelFamily, pool: Pool, settings: Settings
) -> PoolNeeds:
    footprint = _footprint_on(pool.device, model, family)
    is_lm = pool.role in LM_ROLES
    degree = pool.tensor_parallel
    is_plain = pool.device is Device.CPU and pool.engine is not Engine.VLLM
    held = degree * CPU_PROCESS_BYTES if is_plain else degree * ACCELERATOR_PROCESS_BYTES
    held += int((settings.kv_host_mb or 0) * MIB) if is_lm else 0
    has_encoder = pool.role is Role.ENCODER or pool.with_encoder
    host = Need(held, held + (decoding_bytes(settings.limits) if has_encoder else 0))

    fixed = int((settings.adapter_cache_mb or 0) * MIB)
    kv = Need(0, 0)  # Of one rank.
    if is_lm and settings.kv_cache_mb:
        fixed += int(settings.kv_cache_mb * MIB)
    elif is_lm:
        kv = Need(footprint.least_kv // degree, footprint.ample_kv // degree)
    unknown = "nothing tells the size of its weights"
    is_known = footprint.sharded + footprint.unsharded > 0 if is_lm else footprint.encoder > 0

    if pool.device is Device.GPU:
        fixed += footprint.weights(pool, degree)
        gpu = Need(fixed + PROCESS_BYTES, fixed + WORKING_BYTES) + kv
        return PoolNeeds(pool, host, gpu if is_known else unknown)
    # Neuron's SDK holds the weights on the host as it compiles them.
    weights = footprint.weights(pool)
    host += Need(weights, weights)
    if pool.device is Device.CPU:
        # KV gets only a fraction of the memory that the weights leave.
        host += Need(*(degree * int(fixed + n / KV_MEMORY_FRACTION) for n in (kv.least, kv.ample)))
    return PoolNeeds(pool, host if is_known else unknown)


def _footprint_on(device: Device, model: ModelConfig, family: ModelFamily) -> Footprint:
    if device is Device.CPU and model.precision is Precision.FLOAT16:
        model = model.model_copy(update={"precision": Precision.FLOAT32})
    footprint = model_footprint(model, family)
    if model.precision not in INTEGER_BITS or family.quantization.name:
        return footprint
    return replace(footprint, sharded=int(footprint.sharded * INTEGER_BITS[model.precision] / 16))


def _small_files(model: ModelConfig, family: ModelFamily) -> dict[Path, int]:
    if Path(model.model).is_dir():
        return {}
    return {path: path.stat().st_size for path in family.checkpoint.small_files()}


def _weight_files(model: ModelConfig, family: ModelFamily, pool: Pool) -> dict[Path, int] | str:
    if Path(model.model).is_dir():
        return {}
    folder = family.checkpoint.folder
    is_lm = pool.role in LM_ROLES
    names = family.checkpoint.weight_names() if is_lm else encoder_weight_names(family)
    sizes = {name: (folder / name).stat().st_size for name in names if (folder / name).exists()}
    absent = [name for name in names if name not in sizes]
    if absent:
        try:
            sizes |= zip(
                absent, hub.Repository(model.model, folder.name).sizes(absent), strict=True
            )
        except SetupError as error:
            return str(error)
    return {folder / name: size for name, size in sizes.items()}
