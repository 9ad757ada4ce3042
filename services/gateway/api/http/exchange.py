"""A route's request and its answer, apart from the connection that carries them."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json, TolerantBody
from triptych.services.gateway.call import Call
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.tasks.registry import GENERATE_STREAM, TaskEntry

END_OF_STREAM = b"data: [DONE]\n\n"
# Sends some events, and is told whether more will follow.
SendEvents = Callable[[bytes, bool], Awaitable[None]]


def sse_event(body: Json) -> bytes:
    return b"data: %b\n\n" % json.dumps(body, separators=(",", ":")).encode()


def named_event(body: Json) -> bytes:
    """An event that repeats its type as its name, as the Responses and Messages APIs have them."""
    return b"event: %b\n%b" % (body["type"].encode(), sse_event(body))


def error_body(status: int, message: str, param: str = "", code: str | None = None) -> Json:
    """Writes an error as OpenAI does, which is the form of every route that has no other."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param or None, "code": code}}


class Exchange:
    """Translates one request's body for its task, and the task's result for the client.

    Its user calls `start`, and gives the result to `answer`, or to `stream` if `streams` is set.
    """

    task: ClassVar[TaskEntry[Any, Any, Any]]
    keep_alive_event = b": keep-alive\n\n"
    streams = False
    ignored_fields = 0  # How many of the body's fields are unknown, and have no effect.

    def __init__(self, body: Any) -> None:
        """It may run on any thread. It keeps no large part of the body. Raises RequestError."""
        if isinstance(body, TolerantBody):
            self.ignored_fields = body.check_unknown_fields()
        self.request = body.to_request()
        self.model: str = body.model  # The name that the answer gives its model.
        self.streams = getattr(body, "stream", False)

    async def start(self, call: Call) -> Any:
        """Runs the task until it has a result, or a stream of them. Raises RequestError."""
        result = await call.run(self.task, self.request)
        self.model = self.model or call.version.settings.name
        del self.request  # It can be large, and the answer can take long.
        return result

    async def answer(self, result: Any) -> Json | str:
        """Returns the whole answer, as JSON or as plain text."""
        return self.whole(result)

    def whole(self, response: Any) -> Json | str:
        """Writes the answer from the task's complete response, unless `start` has written it."""
        return dict(response)

    async def stream(self, result: Any, send: SendEvents) -> None:
        raise NotImplementedError

    @staticmethod
    def error_body(error: RequestError) -> Json:
        body = error_body(error.http_status, str(error), error.field, error.code)
        if error.missing_media:
            body["error"]["missing_media"] = error.missing_media
        return body

    def error_events(self, error: RequestError) -> bytes:
        """Writes the events that end a stream which has failed."""
        return sse_event(self.error_body(error)) + END_OF_STREAM


class GenerationExchange(Exchange):
    """An exchange whose answer is generated. A subclass writes `whole` and `events`."""

    task = GENERATE_STREAM
    request_id = ""

    async def start(self, call: Call) -> ResponseStream:
        stream: ResponseStream = await super().start(call)
        self.request_id = stream.id
        self.usage = stream.usage  # It grows as the request runs.
        return stream

    async def answer(self, result: ResponseStream) -> Json | str:
        return self.whole(await result.whole())

    async def stream(self, result: ResponseStream, send: SendEvents) -> None:
        while not result.delivered:
            await send(self.events(await result.next_delta()), not result.delivered)

    def events(self, delta: api.GenerateResponse) -> bytes:
        raise NotImplementedError
