"""`triptych adapter`"""

from pathlib import Path
from typing import Annotated

import typer

from triptych.protos.v1 import admin_pb2
from triptych.services.cli.connection import Address, admin_stub, credentials, open_client
from triptych.services.cli.repeats import OneValueCommand
from triptych.services.client.clients import LOCAL_GATEWAY
from triptych.services.runtime.keys import ADMIN_KEY

app = typer.Typer(help="Load and unload LoRA adapters.", no_args_is_help=True)


@app.command(cls=OneValueCommand)
def load(
    name: str,
    source: Annotated[str, typer.Argument(help="A folder on the gateway's node, or a hub name.")],
    model: Annotated[str, typer.Option(help="The model that it adapts, among several.")] = "",
    address: Address = LOCAL_GATEWAY,
) -> None:
    """Make a PEFT adapter available to requests whose model is NAME."""
    source = str(Path(source).resolve()) if Path(source).is_dir() else source
    request = admin_pb2.LoadAdapterRequest(name=name, source=source, model=model)
    with admin_stub(address) as admin:
        info = admin.LoadAdapter(request, metadata=credentials(ADMIN_KEY))
    print(f"{name} changes the {' and the '.join(info.parts)}; its digest is {info.digest[:16]}")


@app.command(cls=OneValueCommand)
def unload(name: str, address: Address = LOCAL_GATEWAY) -> None:
    """Remove an adapter. Requests that are running with it finish."""
    request = admin_pb2.UnloadAdapterRequest(name=name)
    with admin_stub(address) as admin:
        admin.UnloadAdapter(request, metadata=credentials(ADMIN_KEY))


@app.command("list", cls=OneValueCommand)
def list_adapters(address: Address = LOCAL_GATEWAY) -> None:
    """Print the names of the loaded adapters."""
    with open_client(address) as client:
        for model in client.model_info(timeout=20).models or [""]:
            for name in client.model_info(model=model, timeout=20).adapters:
                print(name)
