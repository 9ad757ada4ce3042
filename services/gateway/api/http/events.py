"""Writes server-sent events."""

import json

from triptych.services.gateway.api.http.bodies import Json

END_OF_STREAM = b"data: [DONE]\n\n"


def sse_event(body: Json) -> bytes:
    return b"data: %b\n\n" % json.dumps(body, separators=(",", ":")).encode()


def named_event(body: Json) -> bytes:
    """An event that repeats its type as its name, as the Responses and Messages APIs have them."""
    return b"event: %b\n%b" % (body["type"].encode(), sse_event(body))
