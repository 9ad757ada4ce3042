"""`triptych scale`"""

import time
from typing import Annotated

import typer

from triptych.protos.v1 import admin_pb2
from triptych.runners.interface.errors import SetupError
from triptych.services.cli.connection import Address, admin_stub, cluster_status, credentials
from triptych.services.cli.lifecycle import console
from triptych.services.client.clients import LOCAL_GATEWAY
from triptych.services.config.topology import AUTO, MAX_REPLICAS, PoolState
from triptych.services.runtime.keys import ADMIN_KEY


def scale(
    pool: Annotated[str, typer.Argument(help="A pool's name, such as encoder, or KEY.encoder.")],
    size: Annotated[str, typer.Argument(metavar="N|auto", help="`auto` follows the load.")],
    source: Annotated[
        str, typer.Option("--from", metavar="POOL", help="Pin that pool to give up the difference.")
    ] = "",
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for that size; 0 returns at once.")
    ] = 600,
    address: Address = LOCAL_GATEWAY,
) -> None:
    """Change one pool's size. No other replica restarts, and those that leave drain first."""
    if size == AUTO:
        request = admin_pb2.ScaleRequest(pool=pool, source=source, auto=True)
    elif size.isdecimal() and int(size) <= MAX_REPLICAS:
        request = admin_pb2.ScaleRequest(pool=pool, source=source, replicas=int(size))
    else:
        raise SetupError(f"the size should be a number up to {MAX_REPLICAS}, or auto; not {size!r}")
    with admin_stub(address) as admin:
        admin.Scale(request, timeout=20, metadata=credentials(ADMIN_KEY))
    if timeout:
        console.print(_wait(request, address, time.monotonic() + timeout))


def _wait(request: admin_pb2.ScaleRequest, address: str, deadline: float) -> str:
    told = ""
    with console.status(f"Scaling {request.pool}") as spinner:
        while True:
            [pool] = [p for p in cluster_status(address).pools if p.name == request.pool]
            summary = f"{pool.name}: {pool.ready} of {pool.target} ready"
            if request.auto and pool.autoscaling:
                return f"{summary}, and scaling with its load"
            pinned = not (request.auto or pool.autoscaling)
            if pinned and pool.ready == pool.target == request.replicas and not pool.leaving:
                return summary
            if time.monotonic() > deadline or pool.state == PoolState.FAILED:
                raise SetupError(f"{summary}; {pool.message or 'it goes on trying'}")
            if pool.message not in ("", told):
                told = pool.message
                console.print(f"  {pool.name} {told}")
            spinner.update(summary)
            time.sleep(0.3)
