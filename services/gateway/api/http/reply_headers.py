"""The headers of every HTTP reply: the request's id, and where its time went."""

import re
import time
from collections.abc import Mapping

from starlette.types import Message, Send

from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.runtime.keys import bearer_token

MAX_ID_LENGTH = 128
_UNSAFE_IN_ID = re.compile(r"[^A-Za-z0-9._:/+=@-]")

RawHeaders = list[tuple[bytes, bytes]]


def new_timeline(gateway_id: str, headers: Mapping[str, str]) -> Timeline:
    """Starts a request's timeline, with the caller's x-request-id made safe to log and return."""
    given = headers.get("x-request-id", "")
    keys = (bearer_token(headers.get("authorization", "")), headers.get("x-api-key", ""))
    if any(key and key in given for key in keys):
        return Timeline(gateway_id)
    return Timeline(gateway_id, client_request_id=_UNSAFE_IN_ID.sub("_", given[:MAX_ID_LENGTH]))


def reply_headers(timeline: Timeline, extra: Mapping[str, str] | None = None) -> RawHeaders:
    headers = {
        "x-request-id": timeline.client_request_id or timeline.request_id,
        "server-timing": _server_timing(timeline),
        **(extra or {}),
    }
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]


def with_reply_headers(send: Send, timeline: Timeline) -> Send:
    """Wraps `send` for a reply that no HttpCall writes."""

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *reply_headers(timeline)]
        await send(message)

    return send_with_headers


def _server_timing(timeline: Timeline) -> str:
    times = {name: stage.seconds for name, stage in timeline.stage_times().items()}
    for queue, seconds in timeline.queue_seconds().items():
        times[f"{queue}-queue"] = seconds
    times["total"] = time.monotonic() - timeline.arrived
    return ", ".join(f"{name};dur={1000 * seconds:.1f}" for name, seconds in times.items())
