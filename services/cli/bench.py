"""`triptych bench`"""

import asyncio
import json
import secrets
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

from triptych.runners.interface.errors import SetupError
from triptych.services.bench import chart as charts
from triptych.services.bench.client import BenchError, ChatClient
from triptych.services.bench.inputs import Inputs
from triptych.services.bench.workloads import WORKLOADS, Figures, Run, Traffic
from triptych.services.cli.ask import Detail
from triptych.services.config.settings import HTTP_PORT, LOOPBACK

REPORT_VERSION = 1


def bench(
    address: Annotated[
        str, typer.Option("--address", "--url", metavar="URL", help="Any OpenAI-compatible server.")
    ] = f"http://{LOOPBACK}:{HTTP_PORT}",
    model: Annotated[str | None, typer.Option(help="The server's first by default.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    only: Annotated[str, typer.Option(help="The workloads to run.")] = ",".join(WORKLOADS),
    rate: Annotated[float, typer.Option(min=0.001, help="Open loop: requests a second.")] = 0.5,
    requests: Annotated[int, typer.Option(min=1, help="Open loop: how many.")] = 30,
    picture_share: Annotated[
        float, typer.Option(min=0, max=1, help="Open loop: the share with a new picture.")
    ] = 0.2,
    detail: Annotated[Detail, typer.Option(help="Open loop: of those pictures.")] = Detail.LOW,
    answer_tokens: Annotated[int, typer.Option(min=1, help="Open loop: in each answer.")] = 64,
    slo_ttft: Annotated[float, typer.Option(help="Open loop: seconds to the first token.")] = 5.0,
    slo_itl: Annotated[float, typer.Option(help="Open loop: mean seconds a later token.")] = 0.1,
    seed: Annotated[int | None, typer.Option(help="Random by default, to miss caches.")] = None,
    label: Annotated[str, typer.Option(help="This run's name in reports.")] = "this run",
    json_file: Annotated[Path | None, typer.Option("--json", help="Write a report here.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Write an SVG chart here.")] = None,
    compare: Annotated[
        list[Path] | None, typer.Option(help="An earlier report to show beside. May be repeated.")
    ] = None,
) -> None:
    """Measure a server: first-token time, inter-token latency, throughput and goodput."""
    names = [name.strip() for name in only.split(",")]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise SetupError(f"there is no workload {unknown[0]!r}; use {', '.join(WORKLOADS)}")
    for path in filter(None, (json_file, chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise SetupError(f"cannot write a file at {path}")
    others = [_read_report(path) for path in compare or []]
    traffic = Traffic(rate, requests, picture_share, detail, answer_tokens, slo_ttft, slo_itl)
    seed = secrets.randbits(32) if seed is None else seed
    model, figures = asyncio.run(_measure(address, model, api_key, names, traffic, seed))

    runs = {label: figures}
    for index, (name, other) in enumerate(others, 2):
        runs[f"{name} ({index})" if name in runs else name] = other
    _show(runs)
    if json_file:
        report = {
            "version": REPORT_VERSION,
            "label": label,
            "model": model,
            "seed": seed,
            "load": asdict(traffic),
            "figures": figures,
        }
        json_file.write_text(json.dumps(report, indent=2))
    if chart:
        chart.write_text(charts.to_svg(runs), "utf-8")


async def _measure(
    address: str, model: str | None, key: str | None, names: list[str], traffic: Traffic, seed: int
) -> tuple[str, Figures]:
    url = address if "://" in address else f"http://{address}"
    url = url.rstrip("/").removesuffix("/v1") + "/v1/"
    headers = {"authorization": f"Bearer {key}"} if key else {}
    limits = httpx.Limits(max_connections=None)  # A limit would hold back open-loop arrivals.
    figures: Figures = {}
    try:
        http = httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=900)
        async with http:
            client = ChatClient(http, model or await _first_model(http))
            inputs = Inputs(seed)
            columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
            await client.ask([inputs.story()], 8)  # Warms the server and the connection.
            with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
                for name in names:
                    task = progress.add_task(name, total=1)
                    advance = partial(progress.advance, task)
                    figures |= await WORKLOADS[name](Run(client, inputs, traffic, advance))
                    progress.update(task, completed=1)
    except (BenchError, httpx.InvalidURL) as error:
        raise SetupError(f"{url}: {error}") from None
    return client.model, figures


async def _first_model(http: httpx.AsyncClient) -> str:
    try:
        return str((await http.get("models")).raise_for_status().json()["data"][0]["id"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise BenchError(f"no OpenAI-compatible server lists a model here ({cause})") from None


def _read_report(path: Path) -> tuple[str, Figures]:
    try:
        report = json.loads(path.read_bytes())
        if report["version"] != REPORT_VERSION:
            raise ValueError(f"its version is {report['version']}")
        return str(report["label"]), {name: float(x) for name, x in report["figures"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is not a report of `triptych bench`: {error}") from None


def _show(runs: dict[str, Figures]) -> None:
    table = Table("", box=None)
    for label in runs:
        table.add_column(label, justify="right")
    for figure in next(iter(runs.values())):
        cells = (charts.number(run[figure]) if figure in run else "" for run in runs.values())
        table.add_row(charts.title(figure), *cells)
    Console(markup=False, highlight=False).print(table)
