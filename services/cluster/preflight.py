"""Fits a config to its models, and finds what can be found wrong before any replica starts."""

from pathlib import Path

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import STORE_URL, EcError, check_connector
from triptych.protos.v1.inference_pb2 import MediaOptions
from triptych.runners.backends.cpu.library import resolve_precision
from triptych.runners.backends.neuron.support import can_trace_encoder, cluster_error
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import is_local
from triptych.runners.loading.hub import split_revision
from triptych.runners.loading.lora import adapter_at_commit, read_peft_adapter
from triptych.services.config.schema import ClusterConfig, ModelConfig
from triptych.services.config.topology import (
    AUTO,
    LM_ROLES,
    MAX_REPLICAS,
    Device,
    Engine,
    Pool,
    PoolId,
    Role,
    Topology,
)
from triptych.services.config.validation import (
    NO_GENERATOR,
    ConfigError,
    about_model,
    check_pool_keys,
)
from triptych.services.gateway.media.options import cap_options, read_options
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.request.errors import RequestError
from triptych.services.replica.devices import check_pool
from triptych.services.runtime.family import open_family, preview_family
from triptych.services.runtime.keys import require_key
from triptych.services.runtime.server import listen
from triptych.services.runtime.tls import open_cluster_tls
from triptych.services.vllm.arguments import check_engine_args


def complete_config(
    config: ClusterConfig,
    topology: Topology = Topology.E_PD,
    encoders: int = 1,
    device: Device = Device.CPU,
    tensor_parallel: int = 1,
    download: bool = True,
    replicas: int | None = None,
) -> ClusterConfig:
    """Downloads the models, and adds the pools that the config leaves out.

    Without `download`, a hub model's weights stay on the hub. The other arguments give the pools
    of a model that has none. This looks at no hardware, so the device `auto` is the CPU here;
    `fit_to_host` gives out a host's GPUs before.
    """
    device = Device.CPU if device is Device.AUTO else device
    require_key(config)
    check_connections(config)
    # Without `models`, the shared pools and the flags can be meant for only one model.
    is_alone = not any(model.key for model in config.models)
    models = []
    shared_roles = [Role.GATEWAY]
    for written in config.models:
        with about_model(written.key):
            model = resolve_model(written, device)
            family = check_model(model, download)
            if not model.pools:
                pools = default_pools(family, topology, encoders, device, tensor_parallel, replicas)
                model = model.with_pools({PoolId(model.key, p.role.value): p for p in pools})
            check_pools(model, family)
            check_stages(family, config.pools | model.pools if is_alone else model.pools)
        if is_alone and encoders != 1 and PoolId(model.key, Role.ENCODER) not in model.pools:
            cause = f"{topology} has no encoder pool"
            cause = cause if family.encoder_spec else "this model is text-only"
            raise SetupError(f"--encoders {encoders} cannot be honoured: {cause}")
        if stores_embeddings(config, family):
            shared_roles.append(Role.STORE)
        models.append(_with_budget_as_bound(model))
    present = {pool.role for pool in config.shared_pools.values()}
    added = {PoolId("", r.value): Pool(role=r) for r in shared_roles if r not in present}
    return config.model_copy(update={"models": models, "shared_pools": added | config.shared_pools})


def stores_embeddings(config: ClusterConfig, family: ModelFamily) -> bool:
    """Whether a model needs the built-in store."""
    has_media = family.encoder_spec is not None
    return has_media and isinstance(family, DecoderFamily) and config.ec == STORE_URL


def default_pools(
    family: ModelFamily,
    topology: Topology,
    encoders: int,
    device: Device,
    degree: int,
    replicas: int | None = None,
) -> list[Pool]:
    pools = list(topology.pools(family.encoder_spec is not None, encoders).values())
    if not isinstance(family, DecoderFamily):
        if degree > 1:
            raise SetupError("--tensor-parallel cannot be honoured: this model has only encoders")
        pools = [Pool(role=Role.ENCODER, replicas=max(encoders, replicas or 1))]
    placed = []
    for pool in pools:
        own: dict[str, object] = {"device": device, "tensor_parallel": degree}
        if pool.role is Role.ENCODER:
            own["tensor_parallel"] = 1
            if device is Device.NEURON and not can_trace_encoder(family):
                own["device"] = Device.CPU
        else:
            own["replicas"] = replicas
        placed.append(pool.model_copy(update=own))
    return placed


def _with_budget_as_bound(model: ModelConfig) -> ModelConfig:
    """Under a budget of devices, a pool on `auto` with no bound may grow as far as that allows."""
    pools = dict(model.pools)
    for pool_id, pool in pools.items():
        if model.devices and pool.size == AUTO and not pool.max_replicas:
            most = min(model.devices, MAX_REPLICAS)
            pools[pool_id] = pool.model_copy(update={"max_replicas": most})
    return model.with_pools(pools)


def check_stages(family: ModelFamily, pools: dict[PoolId, Pool]) -> None:
    """Checks that the pools are those that the model needs."""
    roles = {pool.role for pool in pools.values()}
    has_media = family.encoder_spec is not None
    if not isinstance(family, DecoderFamily):
        for pool_id, pool in pools.items():
            if pool.role not in (Role.GATEWAY, Role.ENCODER):
                cause = "this model only embeds, which takes only encoders"
                raise ConfigError(("pools", pool_id.name), cause)
        return
    if roles.isdisjoint(LM_ROLES):
        raise ConfigError(("pools",), NO_GENERATOR)
    for pool_id, pool in pools.items():
        if not has_media and (pool.with_encoder or pool.role in (Role.ENCODER, Role.STORE)):
            cause = "this model is text-only, so it encodes nothing"
            raise ConfigError(("pools", pool_id.name), cause)
    if has_media and Role.ENCODER not in roles and not any(p.with_encoder for p in pools.values()):
        cause = "this model takes media; add an encoder pool, or with_encoder to another"
        raise ConfigError(("pools",), cause)


def check_pools(model: ModelConfig, family: ModelFamily) -> None:
    """Checks that each pool's device can run the model."""
    check_pool_keys(model.pools)
    for pool_id, pool in model.pools.items():
        try:
            check_pool(family, pool, model.precision)
        except SetupError as error:
            raise ConfigError(("pools", pool_id.name), str(error)) from None
    devices = {pool.device for pool in model.pools.values()}
    if Device.NEURON not in devices:
        return
    if fault := cluster_error(family, bool(model.adapters), len(devices) > 1):
        key, cause = fault
        raise ConfigError((key,), cause)


def check_connections(config: ClusterConfig) -> None:
    channel_config = ChannelConfig(tls=open_cluster_tls(config))
    try:
        check_connector(config.ec, channel_config)
    except EcError as error:
        raise ConfigError(("ec",), str(error)) from None


def resolve_model(model: ModelConfig, device: Device) -> ModelConfig:
    """Decides, once for all replicas, what depends on this machine or its working folder."""
    model = with_absolute_paths(model.without_auto_devices())
    devices = {device, *(pool.device for pool in model.pools.values())}
    precision = resolve_precision(model.precision, accelerated=devices != {Device.CPU})
    return _with_vllm_arguments(model.model_copy(update={"precision": precision}))


def _with_vllm_arguments(model: ModelConfig) -> ModelConfig:
    """Checks `engine_args`, and has vLLM start with room for adapters if the model has any."""
    if model.engine is not Engine.VLLM:
        return model
    needed = {"enable_lora": True} if model.adapters else {}
    pools = dict(model.pools)
    for pool_id, pool in pools.items():
        if pool.engine_args is not None:
            check_engine_args(pool.engine_args)
            pools[pool_id] = pool.model_copy(update={"engine_args": needed | pool.engine_args})
    check_engine_args(model.engine_args)
    return model.model_copy(update={"engine_args": needed | model.engine_args, "pools": pools})


def with_absolute_paths(model: ModelConfig) -> ModelConfig:
    """Clients still know the model by the name that it was given."""
    decided = {
        "model": _absolute(model.model),
        "adapters": {name: _absolute(source) for name, source in model.adapters.items()},
        "served_model_name": model.served_model_name or split_revision(model.model)[0],
    }
    return model.model_copy(update=decided)


def _absolute(source: str) -> str:
    """Returns a folder's absolute path. A hub name stays as it is."""
    folder = Path(source).expanduser()
    return str(folder.resolve()) if source and folder.is_dir() else source


def check_ports(config: ClusterConfig) -> None:
    with listen(config.host, config.grpc_port), listen(config.host, config.http_port):
        pass


def check_model(config: ModelConfig, download: bool = True) -> ModelFamily:
    """Opens a model, and checks its keys. Without the weights, a release checks the adapters."""
    has_weights = download or is_local(config.model)
    family = open_family(config) if has_weights else preview_family(config)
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


def check_adapters(
    config: ModelConfig, family: ModelFamily
) -> tuple[dict[str, str], dict[str, bytes]]:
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
