"""The routes of the Messages API: writes answers and errors in its shapes, whole or as events."""

import json

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.anthropic.request import CountBody, MessagesBody
from triptych.services.gateway.api.openai.blocks import Block, Blocks
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.response import Json, named_event
from triptych.services.gateway.request.errors import RequestError

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
STOP_REASONS = {
    api.FINISH_REASON_STOP: "end_turn",
    api.FINISH_REASON_LENGTH: "max_tokens",
    api.FINISH_REASON_TOOL_CALLS: "tool_use",
}
# For each kind of block: the type of its deltas, and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
PING = named_event({"type": "ping"})


async def create(http: HttpCall) -> None:
    streams, ignored, request = await http.read(
        MessagesBody, lambda body: (body.stream, body.check_unknown_fields(), body.to_request())
    )
    if streams:
        http.error_events = lambda error: named_event(error_body(error))
        http.keep_alive(PING)
    stream, model = await http.generate(request)
    del request
    http.count_ignored_fields(ignored)
    writer = MessageWriter(stream.id, model, stream.usage)
    if not streams:
        return await http.send(writer.whole(await stream.whole()))
    await http.relay(stream, writer.events)


async def count_tokens(http: HttpCall) -> None:
    ignored, request = await http.read(
        CountBody, lambda body: (body.check_unknown_fields(), body.to_request())
    )
    tokens = await http.call.tokenize(request)
    http.count_ignored_fields(ignored)
    await http.send({"input_tokens": len(tokens.token_ids)})


def error_body(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.http_status, "invalid_request_error")
    message = str(error)
    if error.code == "context_length_exceeded":
        # Clients match Anthropic's words to start compacting, and drop as much as the numbers say.
        # A prompt that fills the context exactly is over the maximum, since an answer needs room.
        maximum = min(error.context_length, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {maximum} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter:
    def __init__(self, request_id: str, model: str, usage: api.Usage) -> None:
        """`usage` grows as the request runs."""
        self._head = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._usage, self._blocks, self._begun = usage, Blocks(), False

    def whole(self, response: api.GenerateResponse) -> Json:
        [choice] = response.choices
        list(self._blocks.add(choice))
        content = list(map(_content, self._blocks.all))
        return self._head | _ending(choice) | {"content": content, "usage": self._counts()}

    def events(self, delta: api.GenerateResponse) -> bytes:
        events: list[Json] = []
        if not self._begun:
            self._begun = True
            message = self._head | _ending(api.Choice()) | {"content": [], "usage": self._counts()}
            events.append({"type": "message_start", "message": message})
        for choice in delta.choices:
            for change, block in self._blocks.add(choice):
                event: Json = {"type": "content_block_stop", "index": block.index}
                if change == "open":
                    event |= {"type": "content_block_start", "content_block": _content(block)}
                elif change == "add":
                    kind, name = DELTAS[block.kind]
                    event |= {
                        "type": "content_block_delta",
                        "delta": {"type": kind, name: block.parts[-1]},
                    }
                events.append(event)
            if choice.finish_reason:
                events.append(
                    {"type": "message_delta", "delta": _ending(choice), "usage": self._counts()}
                )
                events.append({"type": "message_stop"})
        return b"".join(map(named_event, events))

    def _counts(self) -> Json:
        """Unlike OpenAI's, Anthropic's count of input tokens leaves out the cached ones."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _ending(choice: api.Choice) -> Json:
    reason = "stop_sequence" if choice.stop_string else STOP_REASONS.get(choice.finish_reason)
    if choice.context_full:
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": choice.stop_string or None}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = json.loads(block.text)
    except ValueError:  # The call has only begun, or max_tokens has cut it off.
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
