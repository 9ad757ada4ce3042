"""The route /v1/responses: writes an answer as output items, whole or as events."""

import itertools
import time
from collections.abc import Iterator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai.blocks import Block, Blocks, Change
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.response import Json, named_event
from triptych.services.gateway.api.openai.responses_request import ResponsesBody
from triptych.services.gateway.request.errors import RequestError

# For each kind of block: its id's prefix, and the name of its text in events.
KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


async def respond(http: HttpCall) -> None:
    streams, settings, request = await http.read(
        ResponsesBody, lambda body: (body.stream, body.settings(), body.to_request())
    )
    stream, model = await http.generate(request)
    del request
    writer = ResponseWriter(stream.id, settings | {"model": model})
    if not streams:
        return await http.send(writer.whole(await stream.whole()))
    http.error_events = writer.error_events
    await http.relay(stream, writer.events)


class ResponseWriter:
    def __init__(self, request_id: str, settings: Json) -> None:
        self._id, self._blocks, self._numbers = request_id, Blocks(), itertools.count()
        self._head = settings | {"id": f"resp_{request_id}", "object": "response", "store": False}
        self._head |= {"created_at": int(time.time()), "error": None, "incomplete_details": None}
        self._begun, self._status = False, "completed"

    def whole(self, response: api.GenerateResponse) -> Json:
        list(self._changes(response))
        return self._response(response.usage)

    def events(self, delta: api.GenerateResponse) -> bytes:
        events = []
        if not self._begun:
            self._begun, empty = True, self._head | {"status": "in_progress", "output": []}
            events += [
                {"type": f"response.{name}", "response": empty}
                for name in ("created", "in_progress")
            ]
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
        return self._numbered([event, {"type": "response.failed", "response": response}])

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

    def _item_id(self, block: Block) -> str:
        return f"{KINDS[block.kind][0]}_{self._id}_{block.index}"

    def _item(self, block: Block, done: bool) -> Json:
        ending = self._status if block is self._blocks.all[-1] else "completed"
        item: Json = {"id": self._item_id(block), "status": ending if done else "in_progress"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [_content(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _block_events(self, change: Change, block: Block) -> Iterator[Json]:
        place: Json = {"output_index": block.index}
        within, name = place | {"item_id": self._item_id(block)}, KINDS[block.kind][1]
        if has_part := block.kind != "call":
            within["content_index"] = 0
        scored: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "open":
            yield place | {"type": "response.output_item.added", "item": self._item(block, False)}
            if has_part:
                yield within | {"type": "response.content_part.added", "part": _content(block)}
        elif change == "add":
            yield within | scored | {"type": f"response.{name}.delta", "delta": block.parts[-1]}
        else:
            whole = (
                {"text": block.text} if has_part else {"arguments": block.text, "name": block.name}
            )
            yield within | scored | {"type": f"response.{name}.done"} | whole
            if has_part:
                yield within | {"type": "response.content_part.done", "part": _content(block)}
            yield place | {"type": "response.output_item.done", "item": self._item(block, True)}


def _content(block: Block) -> Json:
    part: Json = {"type": KINDS[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
