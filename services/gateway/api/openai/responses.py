"""The route /v1/responses: writes an answer as output items, whole or as events."""

import itertools
import time
import uuid
from collections.abc import Iterator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai.blocks import Block, Blocks, Change
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.response import Json, named_event
from triptych.services.gateway.api.openai.responses_request import ResponsesBody
from triptych.services.gateway.api.openai.responses_tools import CallForm, custom_input
from triptych.services.gateway.request.errors import RequestError

# For each kind of block: its id's prefix, and the name of its text in events.
KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
    "custom_call": ("ctc", "custom_tool_call_input"),
}


async def respond(http: HttpCall) -> None:
    streams, ignored, request, writer = await http.read(ResponsesBody, _read)
    if streams:
        http.error_events = writer.error_events
        http.keep_alive()
    stream, model = await http.generate(request)
    del request
    http.count_ignored_fields(ignored)
    writer.identify(stream.id, model)
    if not streams:
        return await http.send(writer.whole(await stream.whole()))
    await http.relay(stream, writer.events)


def _read(body: ResponsesBody) -> tuple[bool, int, api.GenerateRequest, "ResponseWriter"]:
    """Returns whether to stream, how many fields are ignored, the request, and its writer."""
    ignored = body.check_unknown_fields()
    request = body.to_request()
    writer = ResponseWriter(body.settings(), body.call_forms())
    writer.identify(uuid.uuid4().hex, body.model)  # For a stream that fails before it generates.
    return body.stream, ignored, request, writer


class ResponseWriter:
    def __init__(self, settings: Json, call_forms: dict[str, CallForm]) -> None:
        self._call_forms = call_forms
        self._blocks = Blocks()
        self._numbers = itertools.count()
        self._head = settings | {"object": "response", "store": False}
        self._head |= {"created_at": int(time.time()), "error": None, "incomplete_details": None}
        self._begun = False
        self._status = "completed"

    def identify(self, request_id: str, model: str) -> None:
        self._id = request_id
        self._head |= {"id": f"resp_{request_id}", "model": model}

    def whole(self, response: api.GenerateResponse) -> Json:
        list(self._changes(response))
        return self._response(response.usage)

    def events(self, delta: api.GenerateResponse) -> bytes:
        events = self._opening()
        for change, block in self._changes(delta):
            events += self._block_events(change, block)
        if delta.HasField("usage"):
            events.append(
                {"type": f"response.{self._status}", "response": self._response(delta.usage)}
            )
        return self._numbered(events)

    def error_events(self, error: RequestError) -> bytes:
        failure = {"code": "server_error", "message": str(error)}
        response = self._head | {"status": "failed", "output": [], "error": failure}
        event = {
            "type": "error",
            "code": error.code,
            "message": str(error),
            "param": error.field or None,
        }
        return self._numbered(
            [*self._opening(), event, {"type": "response.failed", "response": response}]
        )

    def _opening(self) -> list[Json]:
        """The events that every stream starts with, unless they have been written."""
        if self._begun:
            return []
        self._begun = True
        empty = self._head | {"status": "in_progress", "output": []}
        return [
            {"type": f"response.{name}", "response": empty} for name in ("created", "in_progress")
        ]

    def _numbered(self, events: list[Json]) -> bytes:
        return b"".join(named_event(e | {"sequence_number": next(self._numbers)}) for e in events)

    def _changes(self, delta: api.GenerateResponse) -> Iterator[tuple[Change, Block]]:
        for choice in delta.choices:
            if choice.finish_reason == api.FINISH_REASON_LENGTH:
                self._status = "incomplete"
            yield from self._blocks.add(choice)

    def _response(self, usage: api.Usage) -> Json:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        cut = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        output = [self._item(block, done=True) for block in self._blocks.all]
        return self._head | {
            "status": self._status,
            "incomplete_details": cut,
            "output": output,
            "usage": counts,
        }

    def _kind(self, block: Block) -> str:
        if block.kind == "call" and self._call_forms[block.name].is_custom:
            return "custom_call"
        return block.kind

    def _item_id(self, block: Block) -> str:
        return f"{KINDS[self._kind(block)][0]}_{self._id}_{block.index}"

    def _item(self, block: Block, done: bool) -> Json:
        ending = self._status if block is self._blocks.all[-1] else "completed"
        item: Json = {"id": self._item_id(block), "status": ending if done else "in_progress"}
        if block.kind == "call":
            return item | self._call(block)
        item["content"] = [_content(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _call(self, block: Block) -> Json:
        form = self._call_forms[block.name]
        call = {"call_id": block.call_id, "name": form.name}
        if form.namespace:
            call["namespace"] = form.namespace
        if form.is_custom:
            return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return call | {"type": "function_call", "arguments": block.text}

    def _block_events(self, change: Change, block: Block) -> Iterator[Json]:
        place: Json = {"output_index": block.index}
        within = place | {"item_id": self._item_id(block)}
        kind = self._kind(block)
        has_part = block.kind != "call"
        if has_part:
            within["content_index"] = 0
        scored: Json = {"logprobs": []} if kind == "text" else {}
        delta = within | scored | {"type": f"response.{KINDS[kind][1]}.delta"}
        done = within | scored | {"type": f"response.{KINDS[kind][1]}.done"}
        if change == "open":
            yield place | {"type": "response.output_item.added", "item": self._item(block, False)}
            if has_part:
                yield within | {"type": "response.content_part.added", "part": _content(block)}
        elif change == "add":
            if kind != "custom_call":  # Its input is inside JSON, and is read once that is whole.
                yield delta | {"delta": block.parts[-1]}
        else:
            item = self._item(block, True)
            if kind == "custom_call":
                yield delta | {"delta": item["input"]}
                yield done | {"input": item["input"]}
            elif kind == "call":
                yield done | {"arguments": item["arguments"], "name": item["name"]}
            else:
                yield done | {"text": block.text}
                yield within | {"type": "response.content_part.done", "part": _content(block)}
            yield place | {"type": "response.output_item.done", "item": item}


def _content(block: Block) -> Json:
    part: Json = {"type": KINDS[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
