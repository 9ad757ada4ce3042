"""Fits a config to its models, and finds what can be found wrong before any replica starts."""

from pathlib import Path

from triptych.connectors.ec import STORE_URL, EcError, open_connector
from triptych.protos.v1.inference_pb2 import MediaOptions
from triptych.runners.backends.cpu.library import resolve_precision
from triptych.runners.backends.neuron.support import can_trace_encoder, cluster_error
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint, is_local, small_files_folder
from triptych.runners.loading.hub import split_revision
from triptych.runners.loading.lora import adapter_at_commit, read_peft_adapter
from triptych.runners.models.registry import create_family, open_model
from triptych.services.config.schema import Config, ModelConfig
from triptych.services.config.topology import (
    AUTO,
    LM_ROLES,
    MAX_REPLICAS,
    TOP_LEVEL,
    Device,
    Pool,
    Role,
    Topology,
    model_of,
    qualified,
)
from triptych.services.config.validation import NO_GENERATOR, ConfigError, about_model, pool_errors
from triptych.services.gateway.media.options import cap_options, read_options
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.request.errors import RequestError
from triptych.services.replica.devices import check_pool
from triptych.services.runtime.keys import require_key
from triptych.services.runtime.server import listen
from triptych.services.runtime.tls import open_cluster_tls


def complete_config(
    config: Config,
    topology: Topology = Topology.E_PD,
    encoders: int = 1,
    device: Device = Device.CPU,
    tensor_parallel: int = 1,
    download: bool = True,
) -> Config:
    """Downloads the models, and adds the gateway and store pools that the config leaves out.

    Without `download`, a hub model's weights stay there. The other arguments give the pools of a
    model that has none.
    """
    require_key(config)
    _check_connections(config)
    completed, defaults, needs_store = dict[str, Config](), dict[str, Pool](), False
    for key, own in config.by_model().items():
        given = {name.rpartition(".")[2]: pool for name, pool in own.pools.items()}
        with about_model(key):
            own = _resolve_model(own, device)
            family = check_model(own, download)
            pools = given or _default_pools(family, topology, encoders, device, tensor_parallel)
            check_pools(own, family, pools)
            _check_stages(family, pools if config.models else config.shared_pools | pools)
        if encoders != 1 and not config.models and Role.ENCODER not in pools:
            cause = f"{topology} has no encoder pool"
            cause = cause if family.encoder_spec else "this model is text-only"
            raise SetupError(f"--encoders {encoders} cannot be honoured: {cause}")
        needs_store |= bool(family.encoder_spec) and isinstance(family, DecoderFamily)
        defaults |= {} if given else {qualified(key, name): pool for name, pool in pools.items()}
        completed[key] = own.model_copy(update={"pools": _up_to_budget(pools, own.devices)})
    for name, pool in _sharing_gpus(defaults).items() if device is Device.GPU else ():
        completed[model_of(name)].pools[name.rpartition(".")[2]] = pool

    implied = (
        [Role.GATEWAY, Role.STORE] if needs_store and config.ec == STORE_URL else [Role.GATEWAY]
    )
    roles = {pool.role for pool in config.pools.values()}
    added = {role.value: Pool(role=role) for role in implied if role not in roles}
    top = completed.pop(TOP_LEVEL, config)
    models = {
        key: ModelConfig(**{name: getattr(own, name) for name in ModelConfig.model_fields})
        for key, own in completed.items()
    }
    return top.model_copy(update={"pools": added | config.pools | top.pools, "models": models})


def _default_pools(
    family: ModelFamily, topology: Topology, encoders: int, device: Device, degree: int
) -> dict[str, Pool]:
    pools = topology.pools(family.encoder_spec is not None, encoders)
    if not isinstance(family, DecoderFamily):
        if degree > 1:
            raise SetupError("--tensor-parallel cannot be honoured: this model has only encoders")
        pools = {"encoder": Pool(role=Role.ENCODER, replicas=encoders)}
    placed = {}
    for name, pool in pools.items():
        own: dict[str, object] = {"device": device, "tensor_parallel": degree}
        if pool.role is Role.ENCODER:
            own["tensor_parallel"] = 1
            if device is Device.NEURON and not can_trace_encoder(family):
                own["device"] = Device.CPU
        placed[name] = pool.model_copy(update=own)
    return placed


def _sharing_gpus(pools: dict[str, Pool]) -> dict[str, Pool]:
    """If this machine has too few GPUs for the pools, their replicas share one."""
    from triptych.runners.backends.cuda.device import gpu_count

    wanted = sum(pool.minimum * pool.ranks for pool in pools.values())
    if not 0 < (count := gpu_count()) < wanted:
        return pools
    if any(pool.ranks > 1 for pool in pools.values()):
        cause = f"these pools need {wanted} GPUs, and there are {count}"
        raise SetupError(f"{cause}; try --topology epd")
    weight = {name: 1 if pool.role is Role.ENCODER else 4 for name, pool in pools.items()}
    total = sum(weight[name] * pool.minimum for name, pool in pools.items())
    shares = {name: {"GPU": int(100 * weight[name] / total) / 100} for name in pools}
    return {name: p.model_copy(update={"resources": shares[name]}) for name, p in pools.items()}


def _up_to_budget(pools: dict[str, Pool], devices: int | None) -> dict[str, Pool]:
    """Under a budget, a pool on `auto` may grow as far as that allows, unless it says otherwise."""
    most = {"max_replicas": min(devices or 0, MAX_REPLICAS)}
    return {
        name: p.model_copy(update=most) if devices and p.size == AUTO and not p.max_replicas else p
        for name, p in pools.items()
    }


def _check_stages(family: ModelFamily, pools: dict[str, Pool]) -> None:
    """Checks that the pools are those that the model needs."""
    roles, has_media = {pool.role for pool in pools.values()}, family.encoder_spec is not None
    if not isinstance(family, DecoderFamily):
        for name, pool in pools.items():
            if pool.role not in (Role.GATEWAY, Role.ENCODER):
                cause = "this model only embeds, which takes only encoders"
                raise ConfigError(("pools", name), cause)
        return
    if roles.isdisjoint(LM_ROLES):
        raise ConfigError(("pools",), NO_GENERATOR)
    for name, pool in pools.items():
        if not has_media and (pool.with_encoder or pool.role in (Role.ENCODER, Role.STORE)):
            raise ConfigError(("pools", name), "this model is text-only, so it encodes nothing")
    if has_media and Role.ENCODER not in roles and not any(p.with_encoder for p in pools.values()):
        cause = "this model takes media; add an encoder pool, or with_encoder to another"
        raise ConfigError(("pools",), cause)


def check_pools(config: Config, family: ModelFamily, pools: dict[str, Pool]) -> None:
    for name, pool in pools.items():
        for key, cause in pool_errors(name, pool):
            raise ConfigError(("pools", name, *key), cause)
        try:
            check_pool(family, pool, config.precision)
        except SetupError as error:
            raise ConfigError(("pools", name), str(error)) from None
    devices = {pool.device for pool in pools.values() if pool.role.runs_model}
    has_adapters, is_mixed = bool(config.adapters), len(devices) > 1
    if Device.NEURON in devices and (fault := cluster_error(family, has_adapters, is_mixed)):
        raise ConfigError(fault[:1], fault[1])


def resolve_config(config: Config, device: Device = Device.CPU) -> Config:
    """Decides, once for all replicas, what depends on this machine or its working folder."""
    _check_connections(config)
    return _resolve_model(config, device)


def _check_connections(config: Config) -> None:
    open_cluster_tls(config)
    try:
        open_connector(config.ec, list)
    except EcError as error:
        raise ConfigError(("ec",), str(error)) from None


def _resolve_model(config: Config, device: Device) -> Config:
    devices = {device, *(pool.device for pool in config.pools.values())}
    decided = {
        "model": _absolute(config.model),
        "adapters": {name: _absolute(source) for name, source in config.adapters.items()},
        "served_model_name": config.served_model_name or split_revision(config.model)[0],
        "precision": resolve_precision(config.precision, accelerated=devices != {Device.CPU}),
    }
    return config.model_copy(update=decided)


def _absolute(source: str) -> str:
    """Returns a folder's absolute path. A hub name stays as it is."""
    folder = Path(source).expanduser()
    return str(folder.resolve()) if source and folder.is_dir() else source


def check_ports(config: Config) -> None:
    with listen(config.host, config.grpc_port), listen(config.host, config.http_port):
        pass


def check_model(config: Config, download: bool = True) -> ModelFamily:
    """Without the weights, it leaves `check_adapters` to the release."""
    if has_weights := download or is_local(config.model):
        family = open_model(config.model, config.model_impl)
    else:
        family = create_family(Checkpoint(small_files_folder(config.model)), config.model_impl)
    supported = family.processor.options if family.processor else ()
    try:
        options = read_options(MediaOptions(), supported, config)
        if family.processor:
            cap_options(options, config.limits, family.processor)
    except RequestError as error:
        raise ConfigError(("media", error.field), str(error).partition(": ")[2]) from None
    most = family.decoder.max_positions if isinstance(family, DecoderFamily) else 0
    if config.context_length and not most:
        raise ConfigError(("context_length",), "a model that only embeds has its own")
    if (config.context_length or 0) > most:
        cause = f"{config.context_length} exceeds the model's {most}"
        raise ConfigError(("context_length",), cause)
    if has_weights:
        check_adapters(config, family)
        family.checkpoint.digest  # noqa: B018  Cached here, so that replicas do not all hash it.
    return family


def check_adapters(config: Config, family: ModelFamily) -> tuple[dict[str, str], dict[str, bytes]]:
    """Returns the adapters' sources, with hub names at their commits, and their digests."""
    sources = {}
    digests = {}
    for name, source in config.adapters.items():
        try:
            sources[name] = adapter_at_commit(source)
            parts = read_peft_adapter(sources[name], family, int(config.limits.adapter_mb * 2**20))
        except SetupError as error:
            raise ConfigError(("adapters", name), str(error)) from None
        digests[name] = LoraAdapter(parts).digest
    return sources, digests
