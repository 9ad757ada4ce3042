"""`triptych batch`"""

import asyncio
import json
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from triptych.runners.interface.errors import SetupError
from triptych.services.cli.connection import Address
from triptych.services.cli.lifecycle import console
from triptych.services.client.clients import LOCAL_GATEWAY, AsyncClient
from triptych.services.client.errors import InvalidRequestError, OverloadedError, TriptychError

LOWEST_PRIORITY = 2**31 - 1
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"

Json = dict[str, Any]


def batch(
    requests: Annotated[Path, typer.Argument(help="JSON Lines, in OpenAI's batch format.")],
    results: Annotated[Path, typer.Argument(help="Added to, if an earlier run left it.")],
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at a time.")] = 32,
    address: Address = LOCAL_GATEWAY,
) -> None:
    """Answer a file of requests at the lowest priority. Run it again to resume."""
    try:
        if results.exists() and results.samefile(requests):
            raise SetupError("the results need a file of their own")
        total = sum(1 for _ in _lines(requests))
        with results.open("a+b") as output:
            counts = asyncio.run(_run(requests, output, total, concurrency, address))
    except OSError as error:
        raise SetupError(f"{error.filename or results}: {error.strerror}") from None
    summary = f"{counts['answered']} answered, {counts['failed']} failed"
    console.print(f"{summary}, {counts['earlier']} done earlier; see {results}")
    raise typer.Exit(1 if counts["failed"] else 0)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape", newline="\n") as text:
        # Files that were joined together can have a byte-order mark on any line.
        lines = ((number, line.lstrip("\ufeff").strip()) for number, line in enumerate(text, 1))
        yield from ((number, line) for number, line in lines if line)


def _finished(output: IO[bytes]) -> set[object]:
    """The ids that an earlier run has recorded. Cuts off a line that it left half written."""
    output.seek(0)
    keys, end = set(), 0
    for number, line in enumerate(output, 1):
        if not line.endswith(b"\n") and b'{"id": "batch_req_'.startswith(line[:18]):
            break
        try:
            record = json.loads(line)
            keys.add(record["custom_id"] if record["response"] else record["error"]["line"])
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{output.name}:{number}: this is not a file of results") from None
        end += len(line)
    output.truncate(end)
    return keys


def _read(line: str, seen: set[str]) -> tuple[str, str, object]:
    """Returns the id, the route and the body. Raises ValueError."""
    try:
        fields = json.loads(line)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg}, at column {error.colno}") from None
    id_ = fields.get("custom_id") if isinstance(fields, dict) else None
    if not id_ or not isinstance(id_, str):
        raise ValueError("custom_id must be a string")
    if id_ in seen:
        raise ValueError(f"the custom_id {id_[:80]!r} is on an earlier line too")
    seen.add(id_)
    route = fields.get("url", CHAT)
    if fields.get("method", "POST") != "POST" or route not in (CHAT, TEXT):
        raise ValueError(f"only POST {CHAT} and {TEXT} are supported")
    return id_, route, fields.get("body")


async def _run(
    requests: Path, output: IO[bytes], total: int, concurrency: int, address: str
) -> Counter[str]:
    finished, seen, counts, lines = _finished(output), set[str](), Counter[str](), _lines(requests)

    async def handle(number: int, line: str) -> str:
        record: Json = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": None}
        record |= {"response": None, "error": None}
        try:
            record["custom_id"], route, body = _read(line, seen)
        except ValueError as error:
            record["error"] = {"code": "invalid_line", "message": str(error), "line": number}
        if (record["custom_id"] or number) in finished:
            return "earlier"
        if not record["error"]:
            record["response"] = await _answer(client, model, route, body)
        output.write(json.dumps(record).encode() + b"\n")
        output.flush()
        if failure := record["error"] or record["response"]["body"].get("error"):
            console.print(f"{requests}:{number}: {failure['message']}")
        return "failed" if failure else "answered"

    async def work() -> None:
        for number, line in lines:
            outcome = await handle(number, line)
            counts[outcome] += 1
            progress.advance(bar)

    try:
        async with AsyncClient(address) as client:
            model = (await client.model_info()).name
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with Progress(*columns, console=console, transient=True) as progress:
                bar = progress.add_task("Answering", total=total)
                async with asyncio.TaskGroup() as workers:
                    for _ in range(concurrency):
                        workers.create_task(work())
    except* (TriptychError, OSError) as errors:
        raise SetupError(f"{errors.exceptions[0]}; run this again to resume") from None
    return counts


async def _answer(client: AsyncClient, model: str, route: str, body: object) -> Json:
    """Runs one request. An error that is not its fault is raised, so that a later run retries."""
    from triptych.services.gateway.api.openai import request as bodies
    from triptych.services.gateway.api.openai import response as shapes
    from triptych.services.gateway.request.errors import RequestError, http_status

    kind: type[bodies.CompletionBody] = bodies.ChatBody if route == CHAT else bodies.TextBody
    shape = shapes.ChatCompletion if route == CHAT else shapes.TextCompletion
    while True:
        try:
            request = bodies.read_body(kind, json.dumps(body).encode()).to_request()
            response = await client.generate(request, priority=LOWEST_PRIORITY)
        except OverloadedError as error:
            await asyncio.sleep(error.retry_after)
        except (RequestError, TriptychError) as error:
            ours = isinstance(error, RequestError | InvalidRequestError)
            if not ours and error.code not in ("internal", "timeout"):
                raise
            status = http_status(error.code or "request_too_large")
            refusal = shapes.error_body(status, str(error), error.field, error.code)
            return {"status_code": status, "request_id": None, "body": refusal}
        else:
            whole = shape(response.request_id, request.model or model, False).whole(response)
            return {"status_code": 200, "request_id": response.request_id, "body": whole}
