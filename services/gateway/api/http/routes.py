"""A POST route, and how it reads a body into an exchange."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple, get_origin

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from triptych.services.config.settings import Limits
from triptych.services.gateway.api.http.bodies import Json, StrictModel, read_body
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.request.admission import SMALL_BYTES
from triptych.services.gateway.request.complexity import check_json
from triptych.services.gateway.request.errors import RequestError, invalid

FORM = "multipart/form-data"
MAX_FORM_FIELDS = 32


class Route(NamedTuple):
    body: type[StrictModel]
    exchange: type[Exchange]
    summary: str
    media_type: str = "application/json"  # A FORM's body has the upload in its field `file`.

    async def read(self, data: bytearray, content_type: str, limits: Limits) -> Exchange:
        """Parses a request's body, and empties `data`. Raises RequestError."""
        if self.media_type == FORM:
            return self.exchange(await self._read_form(data, content_type, limits))
        if len(data) > SMALL_BYTES:
            return await asyncio.to_thread(self._read_json, data, limits)
        return self._read_json(data, limits)

    def _read_json(self, data: bytearray, limits: Limits) -> Exchange:
        check_json(data, limits)
        body = read_body(self.body, data)
        data.clear()
        return self.exchange(body)

    async def _read_form(self, data: bytearray, content_type: str, limits: Limits) -> StrictModel:
        if not content_type.lower().startswith(FORM):
            raise invalid("", f"the body must be {FORM}")
        headers = Headers({"content-type": content_type})
        parser = MultiPartParser(headers, _slices(data), max_files=1, max_fields=MAX_FORM_FIELDS)
        parser.spool_max_size = limits.request_bytes  # No upload may go to disk.
        try:
            parts = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise invalid("", f"the form cannot be read: {error!s:.200}") from None
        data.clear()
        upload = parts.get("file", "")
        if isinstance(upload, str):
            raise invalid("file", "must be an uploaded file")
        lists = [n for n, f in self.body.model_fields.items() if get_origin(f.annotation) is list]
        fields: Json = {"file": ""}
        for key, value in parts.multi_items():
            name = key.removesuffix("[]")
            if name in lists and value:
                fields.setdefault(name, []).append(value)
            elif name != "file" and value:
                fields[name] = value
        form = read_body(self.body, json.dumps(fields).encode())
        return form.model_copy(update={"file": await upload.read()})


Routes = Mapping[str, Route]  # By path.


async def _slices(data: bytearray) -> AsyncGenerator[bytes, None]:
    """Yields a megabyte at a time, and lets other requests run between them."""
    for start in range(0, len(data), 1 << 20):
        yield bytes(data[start : start + (1 << 20)])
        await asyncio.sleep(0)


def error_response(error: RequestError, exchange: type[Exchange] = Exchange) -> JSONResponse:
    return JSONResponse(exchange.error_body(error), error.http_status, error.headers)
