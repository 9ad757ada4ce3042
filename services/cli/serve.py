"""`triptych serve` and `triptych run`"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from triptych.runners.errors import SetupError
from triptych.runners.precision import Precision
from triptych.services.cli.lifecycle import console, running
from triptych.services.logs import configure_logging
from triptych.services.settings import GRPC_PORT, HTTP_PORT, LOOPBACK, Settings, join_address
from triptych.services.topology import Directory, Pool, Role, Topology, plan_pools

if TYPE_CHECKING:
    from triptych.services.launcher import Launcher

Model = Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")]
PrecisionFlag = Annotated[Precision, typer.Option(help="What the model computes in.")]
Ec = Annotated[str, typer.Option(metavar="URL", help="store:// or file:///FOLDER[?max_mb=N]")]
ServedName = Annotated[str | None, typer.Option(help="The name for clients; MODEL by default.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]
MediaHosts = Annotated[
    list[str] | None,
    typer.Option(metavar="HOST", help="Fetch media URLs from it. May be repeated."),
]
Threads = Annotated[int | None, typer.Option(min=1, help="For each replica; all cores by default.")]
KvCache = Annotated[
    float | None,
    typer.Option(min=0.001, help="For each LM replica; 30% of free memory by default."),
]
ContextLength = Annotated[int | None, typer.Option(min=2, help="The model's own by default.")]
StoreSize = Annotated[int, typer.Option(min=1, help="The built-in store's memory.")]


def serve(
    model: Model,
    topology: Annotated[
        Topology, typer.Option(help="Encoder, prefill, decode; a hyphen parts processes.")
    ] = Topology.E_PD,
    encoders: Annotated[int, typer.Option(min=1, help="The encoder pool's size.")] = 1,
    precision: PrecisionFlag = Precision.AUTO,
    ec: Ec = Settings.ec_url,
    served_model_name: ServedName = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Join this Ray cluster instead of starting one.")
    ] = None,
    no_ray: Annotated[bool, typer.Option("--no-ray", help="Run in this one process.")] = False,
    host: Host = LOOPBACK,
    grpc_port: Port = GRPC_PORT,
    http_port: Port = HTTP_PORT,
    allow_media_host: MediaHosts = None,
    threads: Threads = None,
    kv_cache_mb: KvCache = None,
    context_length: ContextLength = None,
    store_mb: StoreSize = Settings.store_mb,
) -> None:
    """Serve a model on a whole cluster, until Ctrl-C."""
    settings = _settings(locals())
    if no_ray and ray_address:
        raise SetupError("--no-ray and --ray-address exclude each other")
    launcher = prepare(settings, topology, encoders, no_ray, ray_address)
    with running(launcher, gateway_address(settings)):
        console.print(f"Ready: {settings.served_name}")
        console.print(f"  OpenAI  http://{join_address(host, http_port)}/v1")
        console.print(f"  gRPC    {join_address(host, grpc_port)}")
        _wait_for_signal()


def run(
    role: Role,
    model: Annotated[str, typer.Argument(help="As for serve. A store takes none.")] = "",
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="For a gateway: each encoder and LM replica."),
    ] = None,
    store: Annotated[
        list[str] | None, typer.Option(metavar="HOST:PORT", help="Each store replica.")
    ] = None,
    with_encoder: Annotated[
        bool, typer.Option("--with-encoder", help="For prefill or lm: host an encoder too.")
    ] = False,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where decode reaches this prefill.")
    ] = None,
    precision: PrecisionFlag = Precision.AUTO,
    ec: Ec = Settings.ec_url,
    served_model_name: ServedName = None,
    host: Host = LOOPBACK,
    grpc_port: Port = GRPC_PORT,
    http_port: Port = HTTP_PORT,
    allow_media_host: MediaHosts = None,
    threads: Threads = None,
    kv_cache_mb: KvCache = None,
    context_length: ContextLength = None,
    store_mb: StoreSize = Settings.store_mb,
) -> None:
    """Run one service with static peers, under your own orchestrator."""
    settings = _settings(locals())
    from triptych.services.launcher import LocalLauncher

    if with_encoder and role not in (Role.PREFILL, Role.LM):
        raise SetupError("--with-encoder is for the prefill and lm roles")
    if bool(peer) != (role is Role.GATEWAY):
        raise SetupError("a gateway, and only a gateway, needs --peer")
    if role is not Role.STORE:
        if not model:
            raise SetupError(f"the {role} role needs a MODEL")
        uses_store = _check_model(settings) and ec == Settings.ec_url and role is not Role.DECODE
        if uses_store and not store:
            raise SetupError(f"the {role} role needs --store HOST:PORT, or --ec file:///FOLDER")
    pool = Pool(role, role, hosts_encoder=with_encoder)
    launcher = LocalLauncher(settings, [pool], Directory(peer or [], store or []), advertise)
    with running(launcher, None):
        console.print(f"Ready: {role} on {join_address(host, grpc_port)}")
        _wait_for_signal()


def _settings(flags: dict[str, Any]) -> Settings:
    """From the flags that the two commands share."""
    configure_logging()
    model, folder = flags["model"], Path(flags["model"]).expanduser()
    same = (
        "host",
        "grpc_port",
        "http_port",
        "threads",
        "kv_cache_mb",
        "context_length",
        "store_mb",
    )
    return Settings(
        str(folder.resolve()) if model and folder.is_dir() else model,
        flags["served_model_name"] or model,
        flags["precision"].resolve(),
        flags["ec"],
        media_hosts=tuple(flags["allow_media_host"] or ()),
        **{name: flags[name] for name in same},
    )


def prepare(
    settings: Settings,
    topology: Topology,
    encoders: int = 1,
    no_ray: bool = False,
    ray_address: str | None = None,
) -> "Launcher":
    """Finds what can be found wrong before anything starts, and downloads the model."""
    from triptych.connectors.ec import STORE_URL, EcError, open_connector
    from triptych.services.cluster.launcher import RayLauncher
    from triptych.services.hosting import listen
    from triptych.services.launcher import LocalLauncher

    with listen(settings.host, settings.grpc_port), listen(settings.host, settings.http_port):
        pass
    try:
        open_connector(settings.ec_url, list)
    except EcError as error:
        raise SetupError(str(error)) from None
    pools = plan_pools(topology, encoders, _check_model(settings), settings.ec_url == STORE_URL)
    where = "in this process" if no_ray else "on Ray"
    console.print(f"Starting {', '.join(pool.name for pool in pools)} {where}")
    return LocalLauncher(settings, pools) if no_ray else RayLauncher(settings, pools, ray_address)


def _check_model(settings: Settings) -> bool:
    """Returns whether the model takes media."""
    from triptych.runners.models import open_model

    family = open_model(settings.model)
    if (settings.context_length or 0) > (most := family.decoder.max_positions):
        raise SetupError(f"--context-length {settings.context_length} exceeds the model's {most}")
    family.checkpoint.digest  # noqa: B018  Once here, rather than in every replica at once.
    return family.vision is not None


def gateway_address(settings: Settings) -> str:
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(settings.host, settings.host)
    return join_address(host, settings.grpc_port)


def _wait_for_signal() -> None:
    while True:
        time.sleep(0.2)  # Python runs a handler only here, whichever thread took the signal.
