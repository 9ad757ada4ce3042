"""`triptych serve` and `triptych run`"""

import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from triptych.runners.interface.errors import SetupError
from triptych.services.cli import flags
from triptych.services.cli.lifecycle import announce, console, running, say_ready, warn_of_idle_gpus
from triptych.services.cli.ports import claiming_grpc_port
from triptych.services.config.file import written_fields
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.settings import LOOPBACK, join_address
from triptych.services.config.topology import Device, Pool, PoolId, Role, Topology
from triptych.services.runtime.keys import API_KEY, is_loopback, listed_keys
from triptych.services.runtime.state import default_folder

if TYPE_CHECKING:
    from triptych.services.cluster.gpu_layout import PoolFlags
    from triptych.services.replica.launcher import Launcher


_address_option = partial(typer.Option, metavar="HOST:PORT")


def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A Hugging Face name or a folder.")] = None,
    more_models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Others, behind the same ports."),
    ] = None,
    config: flags.ConfigFile = None,
    topology: Annotated[
        Topology | None,
        typer.Option(
            help="Encoder, prefill, decode; a hyphen parts processes.",
            show_default="e-pd, or epd if no GPU is left for encoders",
        ),
    ] = None,
    encoders: Annotated[int | None, typer.Option(min=1, help="The encoder pool's size.")] = None,
    device: flags.DeviceFlag = Device.AUTO,
    tensor_parallel: flags.TensorParallel = None,
    replicas: flags.Replicas = None,
    engine: flags.EngineFlag = None,
    engine_python: flags.EnginePython = None,
    engine_args: flags.EngineArgs = None,
    precision: flags.PrecisionFlag = None,
    model_impl: flags.ModelImpl = None,
    ec: flags.Ec = None,
    state: flags.StateFlag = None,
    served_model_name: flags.ServedName = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Join this Ray cluster instead of starting one.")
    ] = None,
    no_ray: Annotated[bool, typer.Option("--no-ray", help="Run in this one process.")] = False,
    host: flags.Host = None,
    grpc_port: flags.GrpcPort = None,
    http_port: flags.HttpPort = None,
    allow_no_key: flags.NoKey = None,
    allow_media_hosts: flags.MediaHosts = None,
    threads: flags.Threads = None,
    kv_cache_mb: flags.KvCache = None,
    kv_folder: flags.KvFolder = None,
    kv_folder_mb: flags.KvFolderSize = None,
    prefix_cache: flags.PrefixCache = None,
    context_length: flags.ContextLength = None,
    store_mb: flags.StoreSize = None,
    max_sequences: flags.MaxSequences = None,
    speculate: flags.Speculate = None,
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    chat_template: flags.ChatTemplate = None,
    api_key: flags.ApiKeys = None,
) -> None:
    """Serve models on a whole cluster, until Ctrl-C. The flags of `vllm serve` work too."""
    from triptych.services.cluster.gpu_layout import PoolFlags
    from triptych.services.cluster.preflight import check_ports

    chosen = flags.config_from(context, config)
    if no_ray and ray_address:
        raise SetupError("--no-ray and --ray-address exclude each other")
    has_pools = all(model.pools for model in chosen.models)
    is_accelerated = device in (Device.GPU, Device.NEURON)
    if has_pools and (
        topology or encoders or replicas or is_accelerated or (tensor_parallel or 1) > 1
    ):
        pool_flags = "--topology, --encoders, --replicas, --device and --tensor-parallel"
        raise SetupError(f"{pool_flags} would overrule the pools in {config}")
    if not ray_address:
        chosen = _with_default_state(chosen)
    wanted = PoolFlags(topology, encoders, tensor_parallel, replicas)
    names_port = grpc_port or (config and "grpc_port" in written_fields(config))
    with claiming_grpc_port(chosen, may_move=not names_port) as chosen:
        check_ports(chosen)
        chosen = completed(chosen, device, wanted, no_ray, ray_address)
        with running(launcher_for(chosen, no_ray, ray_address)) as progress:
            say_ready(chosen, progress)
            _wait_for_signal()


def _with_default_state(config: ClusterConfig) -> ClusterConfig:
    """Only a cluster on this one machine gets the default, which gateways elsewhere could not see.

    A server that is open to the network gets none, or anyone could read the user's other servers'
    files.
    """
    has_keys = bool(config.tenants or listed_keys(API_KEY))
    if config.state or not (has_keys or is_loopback(config.host)):
        return config
    return config.model_copy(update={"state": str(default_folder())})


def run(
    context: typer.Context,
    role: Role,
    model: Annotated[str, typer.Argument(help="As for serve. A store takes none.")] = "",
    peer: Annotated[
        list[str] | None, _address_option(help="For a gateway: each encoder and LM replica.")
    ] = None,
    store: Annotated[list[str] | None, _address_option(help="Each store replica.")] = None,
    with_encoder: Annotated[
        bool, typer.Option("--with-encoder", help="For prefill or lm: host an encoder too.")
    ] = False,
    advertise: Annotated[
        str | None, _address_option(help="Where decode reaches this prefill.")
    ] = None,
    config: flags.ConfigFile = None,
    device: flags.DeviceFlag = Device.AUTO,
    tensor_parallel: flags.TensorParallel = 1,
    engine: flags.EngineFlag = None,
    engine_python: flags.EnginePython = None,
    engine_args: flags.EngineArgs = None,
    precision: flags.PrecisionFlag = None,
    model_impl: flags.ModelImpl = None,
    ec: flags.Ec = None,
    state: flags.StateFlag = None,
    served_model_name: flags.ServedName = None,
    host: flags.Host = None,
    grpc_port: flags.GrpcPort = None,
    http_port: flags.HttpPort = None,
    allow_no_key: flags.NoKey = None,
    allow_media_hosts: flags.MediaHosts = None,
    threads: flags.Threads = None,
    kv_cache_mb: flags.KvCache = None,
    kv_folder: flags.KvFolder = None,
    kv_folder_mb: flags.KvFolderSize = None,
    prefix_cache: flags.PrefixCache = None,
    context_length: flags.ContextLength = None,
    store_mb: flags.StoreSize = None,
    max_sequences: flags.MaxSequences = None,
    speculate: flags.Speculate = None,
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    chat_template: flags.ChatTemplate = None,
    api_key: flags.ApiKeys = None,
) -> None:
    """Run one service with static peers, under your own orchestrator."""
    from triptych.services.cluster import preflight
    from triptych.services.cluster.device_choice import choose_device
    from triptych.services.replica.launcher import LocalLauncher
    from triptych.services.runtime.directory import ClusterDirectory
    from triptych.services.runtime.keys import API_KEY, CLUSTER_TOKEN, require_key

    if config and not model:
        del context.params["model"]
    chosen = flags.config_from(context, config)
    if any(each.key for each in chosen.models):
        raise SetupError(f"{config}: `models` needs `triptych serve` or `triptych deploy`")
    preflight.check_connections(chosen)
    if with_encoder and role not in (Role.PREFILL, Role.LM):
        raise SetupError("--with-encoder is for the prefill and lm roles")
    if bool(peer) != (role is Role.GATEWAY):
        raise SetupError("a gateway, and only a gateway, needs --peer")
    require_key(chosen, API_KEY if role is Role.GATEWAY else CLUSTER_TOKEN)
    degree = tensor_parallel or 1
    own = Pool(role=role, with_encoder=with_encoder, device=device, tensor_parallel=degree)
    served, device = choose_device(chosen.models[0], own, console.print)
    pools = {PoolId("", role.value): own.model_copy(update={"device": device})}
    served = preflight.resolve_model(served, device).with_pools(pools)
    if role is not Role.STORE:
        if not served.model:
            raise SetupError(f"the {role} role needs a MODEL")
        family = preflight.check_model(served)
        preflight.check_pools(served, family)
        if preflight.stores_embeddings(chosen, family) and role is not Role.DECODE and not store:
            raise SetupError(f"the {role} role needs --store HOST:PORT, or another --ec")
    if role.runs_model:
        alone = chosen.model_copy(update={"models": [served], "shared_pools": {}})
    else:
        alone = chosen.model_copy(update={"models": [served.with_pools({})], "shared_pools": pools})
    with running(LocalLauncher(alone, ClusterDirectory(peer or [], store or []), advertise)):
        console.print(f"Ready: {role} on {join_address(chosen.host, chosen.grpc_port)}")
        _wait_for_signal()


def completed(
    config: ClusterConfig,
    device: Device,
    wanted: "PoolFlags",
    no_ray: bool = False,
    ray_address: str | None = None,
) -> ClusterConfig:
    """Chooses the pools and their devices, and then downloads the models."""
    from triptych.services.cluster import host_fit
    from triptych.services.cluster.device_choice import check_interpreters, find_driver
    from triptych.services.cluster.preflight import complete_config

    if not ray_address:
        check_interpreters(config)
        config = host_fit.fit_to_host(config, device, wanted, console.print, one_process=no_ray)
    topology = wanted.topology or Topology.E_PD
    degree = wanted.tensor_parallel or 1
    complete = complete_config(
        config, topology, wanted.encoders or 1, device, degree, replicas=wanted.replicas
    )
    if ray_address and device is Device.GPU:
        return host_fit.share_local_gpus(complete, given=config)
    if ray_address and device is Device.AUTO and find_driver(console.print):
        warn_of_idle_gpus(config, complete)
    return complete


def on_free_ports(config: ClusterConfig) -> ClusterConfig:
    """For a cluster that only this command will call."""
    from triptych.services.runtime.server import listen

    with listen(LOOPBACK, 0) as one, listen(LOOPBACK, 0) as other:
        ports = {"grpc_port": one.getsockname()[1], "http_port": other.getsockname()[1]}
    return config.model_copy(update=ports | {"log_requests": False})


def launcher_for(
    config: ClusterConfig, no_ray: bool = False, ray_address: str | None = None
) -> "Launcher":
    from triptych.services.cluster.ray.launcher import RayLauncher
    from triptych.services.replica.launcher import LocalLauncher

    announce(config, "in this process" if no_ray else "on Ray")
    return LocalLauncher(config) if no_ray else RayLauncher(config, ray_address)


def _wait_for_signal() -> None:
    while True:
        time.sleep(0.2)  # Python runs a handler only here, whichever thread took the signal.
