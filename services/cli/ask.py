"""`triptych ask`"""

import re
from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.errors import SetupError
from triptych.services.cli.connection import Address, open_client
from triptych.services.client import requests
from triptych.services.client.clients import LOCAL_GATEWAY
from triptych.services.client.options import Options

# A model can be led to write escape sequences, which a terminal would obey.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Detail(StrEnum):
    """How finely a picture is encoded, as in OpenAI's API."""

    AUTO = "auto"
    LOW = "low"
    HIGH = "high"


def ask(
    question: str,
    image: Annotated[
        list[str] | None,
        typer.Option("--image", "-i", help="A picture or a PDF, or its URL. Repeatable."),
    ] = None,
    video: Annotated[list[str] | None, typer.Option(help="As --image, for a video.")] = None,
    audio: Annotated[list[str] | None, typer.Option(help="As --image, for sound.")] = None,
    pages: Annotated[str, typer.Option(help="Of each PDF or TIFF, such as 1-3,7.")] = "",
    dpi: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="For a PDF; 144 by default.")
    ] = None,
    model: Annotated[str, typer.Option(help="A model's or an adapter's name.")] = "",
    detail: Annotated[Detail, typer.Option(help="`low` is the quickest.")] = Detail.AUTO,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**31 - 1)] = 256,
    temperature: float = 0.0,
    seed: Annotated[int | None, typer.Option(min=-(2**63), max=2**63 - 1)] = None,
    stages: Annotated[bool, typer.Option("--stages", help="Show where the time went.")] = False,
    address: Address = LOCAL_GATEWAY,
) -> None:
    """Ask a running cluster a question, and stream its answer."""
    try:
        parts = [requests.image(source, detail.value) for source in image or []]
        parts += map(requests.video, video or [])
        parts += map(requests.audio, audio or [])
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None
    options = Options(model=model, max_tokens=max_tokens, temperature=temperature)
    if seed is not None:
        options["seed"] = seed
    if pages or dpi:
        options["media_options"] = {"pages": pages, **({"dpi": dpi} if dpi else {})}
    begun = False
    console = Console(stderr=True)
    with open_client(address) as client, console.status("Reading the prompt") as spinner:
        for piece in client.stream([requests.message("user", *parts, question)], **options):
            spinner.stop()
            text = _CONTROLS.sub("", piece.choices[0].text)
            print(text if begun else text.lstrip(), end="", flush=True)
            begun = begun or bool(text.strip())
    print()
    if stages:
        _show_stages(piece)


def _show_stages(last: api.GenerateResponse) -> None:
    table = Table("stage", "replica", box=None)
    for heading in ("start", "waited", "worked", "on"):
        table.add_column(heading, justify="right")
    for stage in last.stages:
        counted = {"read": "files", "encode": "units"}.get(stage.name, "tokens")
        waited = stage.duration_seconds - stage.working_seconds
        times = (f"{s:.2f} s" for s in (stage.start_seconds, waited, stage.working_seconds))
        table.add_row(stage.name, stage.replica, *times, f"{stage.count} {counted}")
    usage = last.usage
    console = Console(markup=False, highlight=False)
    console.print("", table)
    units = f"{usage.encoded_units} of {usage.media_units} units encoded"
    console.print(f" {units}; {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached")
