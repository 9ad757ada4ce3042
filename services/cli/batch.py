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
ROUTES = CHAT, TEXT, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"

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


def _key(record: Json) -> object:
    """What tells a record's request from the others: its id or, if its line was bad, that line."""
    return record["custom_id"] if record["response"] else record["error"]["line"]


def _failure(record: Json) -> str:
    error = record["error"] or record["response"]["body"].get("error")
    return str(error["message"]) if error else ""


def _finished(output: IO[bytes]) -> dict[object, str]:
    """Why each request that an earlier run has recorded failed, or "" if it did not. Cuts off a
    line that the run left half written."""
    output.seek(0)
    failures, end = {}, 0
    for number, line in enumerate(output, 1):
        if not line.endswith(b"\n") and b'{"id": "batch_req_'.startswith(line[:18]):
            break
        try:
            record = json.loads(line)
            failures[_key(record)] = _failure(record)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SetupError(f"{output.name}:{number}: this is not a file of results") from None
        end += len(line)
    output.truncate(end)
    return failures


def _read(line: str, seen: set[str], record: Json) -> tuple[str, object]:
    """Returns the route and the body, and gives the record its id. Raises ValueError."""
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
    record["custom_id"] = id_
    route = fields.get("url", CHAT)
    if fields.get("method", "POST") != "POST" or route not in ROUTES:
        raise ValueError(f"only POST to {', '.join(ROUTES)} is supported")
    return route, fields.get("body")


async def _run(
    requests: Path, output: IO[bytes], total: int, concurrency: int, address: str
) -> Counter[str]:
    finished, seen, counts, lines = _finished(output), set[str](), Counter[str](), _lines(requests)

    async def handle(number: int, line: str) -> str:
        record: Json = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": None}
        record |= {"response": None, "error": None}
        try:
            route, body = _read(line, seen, record)
        except ValueError as error:
            record["error"] = {"code": "invalid_line", "message": str(error), "line": number}
        key = number if record["error"] else record["custom_id"]
        if key not in finished:
            if not record["error"]:
                record["response"] = await _answer(client, model, route, body)
            output.write(json.dumps(record).encode() + b"\n")
            output.flush()
        if failure := finished[key] if key in finished else _failure(record):
            console.print(f"{requests}:{number}: {failure}")
            return "failed"
        return "earlier" if key in finished else "answered"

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
    from triptych.services.gateway.api.openai.response import error_body
    from triptych.services.gateway.request.errors import RequestError, http_status

    while True:
        try:
            request_id, answer = await _send(client, model, route, json.dumps(body).encode())
        except OverloadedError as error:
            await asyncio.sleep(error.retry_after)
        except (RequestError, TriptychError) as error:
            ours = isinstance(error, RequestError | InvalidRequestError)
            if not ours and error.code not in ("internal", "timeout"):
                raise
            status = http_status(error.code or "request_too_large")
            refusal = error_body(status, str(error), error.field, error.code)
            return {"status_code": status, "request_id": None, "body": refusal}
        else:
            return {"status_code": 200, "request_id": request_id, "body": answer}


async def _send(
    client: AsyncClient, model: str, route: str, body: bytes
) -> tuple[str | None, Json]:
    """Reads a body and writes its answer as the gateway's HTTP routes would, but goes by gRPC."""
    from triptych.services.gateway.api.openai import completions, embeddings
    from triptych.services.gateway.api.openai import request as bodies
    from triptych.services.gateway.api.openai import response as shapes

    if route == EMBEDDINGS:
        fields = bodies.read_body(embeddings.EmbeddingsBody, body)
        (texts := fields.to_request()).priority = LOWEST_PRIORITY
        vectors = await client._call("Embed", texts, None)
        return None, embeddings.embeddings_body(
            vectors, fields.model or model, fields.encoding_format
        )
    kind: type[bodies.CompletionBody] = bodies.ChatBody if route == CHAT else bodies.TextBody
    shape = shapes.ChatCompletion if route == CHAT else shapes.TextCompletion
    _, options, request = completions.read_completion(bodies.read_body(kind, body))
    response = await client.generate(request, priority=LOWEST_PRIORITY)
    return response.request_id, shape(response.request_id, request.model or model, options).whole(
        response
    )
