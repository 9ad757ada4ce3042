"""`triptych batch FOLDER OUT`: the question, the server, and what is said at the end."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.errors import SetupError
from triptych.services.bulk import doctags
from triptych.services.bulk.asking import Question, Status
from triptych.services.bulk.folder_job import FolderJob, Tally
from triptych.services.bulk.results import INDEX, Format, Results
from triptych.services.cli import batch_progress
from triptych.services.cli.connection import open_client
from triptych.services.cli.flags import config_from
from triptych.services.cli.lifecycle import (
    Interrupted,
    console,
    gateway_address,
    interrupt_on_signals,
    running,
)
from triptych.services.cli.serve import completed, launcher_for, on_free_ports
from triptych.services.client.clients import Client
from triptych.services.client.errors import UnavailableError
from triptych.services.config.settings import LOOPBACK
from triptych.services.config.topology import Device

EXIT_FAILED = 1
EXIT_INCOMPLETE = 3  # The parser of the command line has taken 2.
EXIT_INTERRUPTED = 130


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())  # From bytes, it also reads a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise SetupError(f"{path} must hold a JSON Schema, which is an object")
    return schema


def answer_folder(
    context: typer.Context,
    folder: Path,
    out: Path,
    question: Question,
    form: Format | None,
    concurrency: int,
    address: str,
) -> int:
    """Runs the job, and returns the command's exit status."""
    interrupt_on_signals()
    tally = None
    try:
        with (
            contextlib.suppress(Interrupted),
            contextlib.closing(Results(folder, out)) as output,
            _server(context, question.model, address) as address,
            open_client(address) as client,
        ):
            model = client.model_info(model=question.model)
            is_data = question.schema is not None or "embed" in model.tasks
            form = form or (Format.JSON if is_data else Format.MARKDOWN)
            question = _fit_to_model(question, form, client, model)
            job = FolderJob(
                client, model, question, output, form, concurrency, batch_progress.report
            )
            with batch_progress.showing(job.tally, folder, out):
                job.run()
            tally = job.tally
    except sqlite3.Error as error:
        raise SetupError(f"the journal in {out} cannot be used: {error}") from None
    if tally is None:
        console.print("Interrupted; run this again to resume.")
        return EXIT_INTERRUPTED
    console.print(f"{batch_progress.summary(tally)}; see {out / INDEX}")
    return _exit_status(tally)


@contextlib.contextmanager
def _server(context: typer.Context, model: str, address: str) -> Iterator[str]:
    """Yields a gateway's address. Given a model, it starts one if this machine has none there."""
    is_local = address.rpartition(":")[0] in (LOOPBACK, "localhost", "[::1]")
    if not model or not is_local or _has_gateway(address):
        yield address
        return
    from triptych.services.cluster.gpu_layout import PoolFlags

    config = on_free_ports(config_from(context, None))
    config = completed(config, Device.AUTO, PoolFlags(), no_ray=True)
    with running(launcher_for(config, no_ray=True)):
        yield gateway_address(config)


def _has_gateway(address: str) -> bool:
    with open_client(address) as client:
        try:
            client.model_info()
        except UnavailableError as error:
            return bool(error.code)
    return True


def _fit_to_model(
    question: Question, form: Format, client: Client, model: api.ModelInfo
) -> Question:
    """Fills in what follows from the model. Raises SetupError if it cannot do the job."""
    question = replace(question, model=question.model or model.name)
    if set(model.modalities) == {"text"}:
        raise SetupError(f"{model.name} takes only text; choose a model that takes files")
    if "embed" in model.tasks:
        if question.prompt or question.schema is not None or question.max_tokens:
            raise SetupError(
                f"{model.name} embeds, and takes no --prompt, --schema or --max-tokens"
            )
        if form is not Format.JSON:
            raise SetupError(f"{model.name} embeds, so its results can only be JSON")
        return replace(question, embed=True)
    if "rerank" in model.tasks:
        raise SetupError(f"{model.name} reranks; choose a model that generates or embeds")
    if "generate" not in model.tasks:
        if question.schema is not None or question.max_tokens:
            raise SetupError(f"{model.name} transcribes, and takes no --schema or --max-tokens")
        return replace(question, transcribe=True)
    if question.schema is None and doctags.is_written_by(client, question.model):
        if form is Format.MARKDOWN and not doctags.can_convert():
            advice = "pip install docling-core, or keep the DocTags with --format json"
            raise SetupError(f"Markdown from DocTags needs docling-core: {advice}")
        return replace(question, prompt=question.prompt or doctags.PROMPT, keep_special_tokens=True)
    if not question.prompt:
        raise SetupError(f"say what to ask {model.name} about each page, with --prompt TEXT")
    return question


def _exit_status(tally: Tally) -> int:
    if tally.files[Status.FAILED] or not tally.pages_met:
        return EXIT_FAILED
    if tally.files[Status.CUT_OFF] or tally.files[Status.LOOPED]:
        return EXIT_INCOMPLETE
    return 0
