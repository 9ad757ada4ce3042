"""`triptych adapter`"""

from pathlib import Path
from typing import Annotated

import typer

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from triptych.services.cli.connection import LOCAL_GATEWAY, Address, connect, credentials
from triptych.services.runtime.keys import ADMIN_KEY, API_KEY

app = typer.Typer(help="Load and unload LoRA adapters.", no_args_is_help=True)


@app.command()
def load(
    name: str,
    source: Annotated[str, typer.Argument(help="A folder on the gateway's node, or a hub name.")],
    address: Address = LOCAL_GATEWAY,
) -> None:
    """Make a PEFT adapter available to requests whose model is NAME."""
    source = str(Path(source).resolve()) if Path(source).is_dir() else source
    request = admin_pb2.LoadAdapterRequest(name=name, source=source)
    with connect(address) as channel:
        info = admin_pb2_grpc.AdminStub(channel).LoadAdapter(
            request, metadata=credentials(ADMIN_KEY)
        )
    print(f"{name} changes the {' and the '.join(info.parts)}; its digest is {info.digest[:16]}")


@app.command()
def unload(name: str, address: Address = LOCAL_GATEWAY) -> None:
    """Requests that are running with it finish."""
    request = admin_pb2.UnloadAdapterRequest(name=name)
    with connect(address) as channel:
        admin_pb2_grpc.AdminStub(channel).UnloadAdapter(request, metadata=credentials(ADMIN_KEY))


@app.command("list")
def list_adapters(address: Address = LOCAL_GATEWAY) -> None:
    """Print the names of the loaded adapters."""
    with connect(address) as channel:
        stub, request = (
            inference_pb2_grpc.InferenceStub(channel),
            inference_pb2.GetModelInfoRequest(),
        )
        for name in stub.GetModelInfo(request, timeout=20, metadata=credentials(API_KEY)).adapters:
            print(name)
