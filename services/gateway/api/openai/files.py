"""OpenAI's Files API."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Annotated, Literal, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from starlette.requests import ClientDisconnect

from triptych.services.gateway.api.http.bodies import Json, StrictModel, read_body
from triptych.services.gateway.api.http.transfers import (
    MAX_FORM_BYTES,
    StreamedForm,
    StreamedResponse,
)
from triptych.services.gateway.call import Calls
from triptych.services.gateway.jobs.batches import Batches
from triptych.services.gateway.media.stored_files import (
    KEEP_SECONDS,
    PART_BYTES,
    StoredFile,
    TenantFiles,
    required,
)
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.errors import invalid, past_deadline
from triptych.services.gateway.request.shared_limit import Claimant
from triptych.services.runtime.state import in_thread

FILES_PATH = "/v1/files"
MAX_FILENAME_LENGTH = 512
READS_AT_ONCE = 8  # For one listing.

Query = TypeVar("Query", bound=StrictModel)


class ExpiresAfter(StrictModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=1, le=KEEP_SECONDS)]


class FileForm(StrictModel):
    purpose: Literal["batch", "user_data", "vision", "assistants"]
    expires_after: ExpiresAfter | None = None


class FileQuery(StrictModel):
    ignored_fields = ("api-version", "beta")
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


def read_query(kind: type[Query], request: Request) -> Query:
    return read_body(kind, json.dumps(dict(request.query_params)).encode())


def file_object(file: StoredFile) -> Json:
    return {"object": "file", "status": "processed", **file.model_dump(exclude={"parts"})}


@contextlib.contextmanager
def admitted(calls: Calls, batches: Batches, request: Request) -> Iterator[AdmissionTicket]:
    """Counts a transfer's buffer against the gateway's, and holds up a drain while it lasts."""
    with calls.intake.enter(Claimant(request.auth.name, request.auth.fraction)) as ticket:
        ticket.reserve(min(PART_BYTES, ticket.limits.request_bytes))
        batches.transfers += 1
        try:
            yield ticket
        finally:
            batches.transfers -= 1


async def list_page(
    ids: list[str], limit: int, describe: Callable[[str], Awaitable[Json | None]]
) -> AsyncIterator[bytes]:
    """Writes OpenAI's list of the first `limit` ids that `describe` gives an object for."""
    text = '{"object":"list","data":['
    listed: list[str] = []
    has_more = False
    for start in range(0, len(ids), READS_AT_ONCE):
        objects = await asyncio.gather(*map(describe, ids[start : start + READS_AT_ONCE]))
        for found in filter(None, objects):
            has_more = len(listed) == limit
            if not has_more:
                text += ("," if listed else "") + json.dumps(found)
                listed.append(found["id"])
        if has_more:
            break
        yield text.encode()
        text = ""
    ends = {"first_id": listed[0] if listed else None, "last_id": listed[-1] if listed else None}
    yield f"{text}],{json.dumps(ends | {'has_more': has_more})[1:]}".encode()


def add_file_routes(app: FastAPI, calls: Calls, optional: Batches | None) -> None:
    def files_of(request: Request) -> TenantFiles:
        return required(optional).space.files_of(request.auth.name)

    def streamed(request: Request, pieces: AsyncIterator[bytes], headers: Json) -> Response:
        admit = partial(admitted, calls, required(optional), request)
        return StreamedResponse(pieces, headers, admit)

    @app.post(FILES_PATH)
    async def upload_file(request: Request) -> Response:
        batches = required(optional)
        seconds = calls.intake.limits.request_seconds
        try:
            with admitted(calls, batches, request) as ticket:
                async with asyncio.timeout(seconds):
                    return JSONResponse(file_object(await _store(request, batches, ticket)))
        except TimeoutError:
            raise past_deadline(seconds) from None
        except ClientDisconnect:
            return Response(status_code=400)

    @app.get(FILES_PATH)
    async def list_files(request: Request) -> Response:
        files = files_of(request)
        query = read_query(FileQuery, request)
        ids = [str(file_id) for file_id in await in_thread(files.ids)]
        if query.order == "asc":
            ids = [each for each in ids if each > query.after]
        else:
            ids = [each for each in reversed(ids) if not query.after or each < query.after]

        async def describe(file_id: str) -> Json | None:
            file = await in_thread(files.find, file_id)
            return file_object(file) if file and query.purpose in ("", file.purpose) else None

        page = list_page(ids, query.limit, describe)
        return streamed(request, page, {"content-type": "application/json"})

    @app.get("/v1/files/{file_id}")
    async def retrieve_file(request: Request, file_id: str) -> Response:
        return JSONResponse(file_object(await in_thread(files_of(request).get, file_id)))

    @app.get("/v1/files/{file_id}/content")
    async def download_file(request: Request, file_id: str) -> Response:
        files = files_of(request)
        file = await in_thread(files.get, file_id)
        headers = {
            "content-length": str(file.bytes),
            # A browser must not show a user's file as a page of this origin.
            "content-type": "application/octet-stream",
            "content-disposition": "attachment",
            "x-content-type-options": "nosniff",
        }
        return streamed(request, files.content(file), headers)

    @app.delete("/v1/files/{file_id}")
    async def delete_file(request: Request, file_id: str) -> Response:
        await in_thread(files_of(request).delete, file_id)
        return JSONResponse({"id": file_id, "object": "file", "deleted": True})


async def _store(request: Request, batches: Batches, ticket: AdmissionTicket) -> StoredFile:
    async with batches.space.upload(request.auth.name) as upload:
        upload.check_room(int(request.headers.get("content-length", 0)) - MAX_FORM_BYTES)
        form = StreamedForm()
        await form.read(request, ticket, upload.write)
        options = _read_options(form.fields)
        filename = form.filename or ""
        if len(filename) > MAX_FILENAME_LENGTH:
            raise invalid("file", f"its name must be at most {MAX_FILENAME_LENGTH} characters")
        seconds = KEEP_SECONDS if options.purpose == "batch" else None
        if options.expires_after:
            seconds = options.expires_after.seconds
        return await upload.finish(filename, options.purpose, seconds)


def _read_options(fields: dict[str, str]) -> FileForm:
    """A form spells a nested field as `expires_after[seconds]`."""
    prefix = "expires_after["
    nested = {k[len(prefix) : -1]: v for k, v in fields.items() if k.startswith(prefix)}
    plain: Json = {k: v for k, v in fields.items() if not k.startswith(prefix)}
    return read_body(FileForm, json.dumps({"expires_after": nested or None} | plain).encode())
