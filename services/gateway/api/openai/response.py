"""Writes answers and errors in the shapes of OpenAI's API."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Any

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.request.errors import RequestError

Json = dict[str, Any]

FINISH_REASONS = {
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
DRAFT_COUNTS = [
    f"{outcome}_{kind}_tokens"
    for kind in ("prediction", "draft")
    for outcome in ("accepted", "rejected")
]
END_OF_STREAM = b"data: [DONE]\n\n"


def error_body(status: int, message: str, param: str = "", code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param or None, "code": code}}


def request_error_body(error: RequestError) -> Json:
    body = error_body(error.http_status, str(error), error.field, error.code)
    if error.missing_media:
        body["error"]["missing_media"] = error.missing_media
    return body


def media_info(info: api.MediaInfo) -> Json:
    return {field.name: getattr(info, field.name) for field in info.DESCRIPTOR.fields}


def error_events(error: RequestError) -> bytes:
    """Ends a stream that has failed."""
    return sse_event(request_error_body(error)) + END_OF_STREAM


def named_event(body: Json) -> bytes:
    """An event that repeats its type as its name, as the Responses and Messages APIs have them."""
    return b"event: %b\n%b" % (body["type"].encode(), sse_event(body))


def sse_event(body: Json) -> bytes:
    return b"data: %b\n\n" % json.dumps(body, separators=(",", ":")).encode()


@dataclass(frozen=True)
class ResponseOptions:
    """What a request wants in its response, beyond the answer."""

    include_usage: bool = False
    continuous_usage: bool = False
    echo: bool = False
    token_ids: bool = False
    prompt_logprobs: bool = False


class ChatCompletion:
    """Writes one request's chat completion, whole or as server-sent events."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, options: ResponseOptions) -> None:
        completion_id = f"{self.ID_PREFIX}-{request_id}"
        self._head = {"id": completion_id, "created": int(time.time()), "model": model}
        self._options, self._include_usage = options, options.include_usage
        self._started_choices: set[int] = set()
        self._templates: dict[int, tuple[bytes, bytes, bytes]] = {}

    def _write_choice(self, choice: api.Choice, streamed: bool) -> Json:
        message: Json = {"content": choice.text}
        if choice.reasoning:  # Clients read reasoning under one name or the other.
            message |= dict.fromkeys(("reasoning", "reasoning_content"), choice.reasoning)
        if choice.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in choice.tool_calls]
        if not streamed:
            if choice.tool_calls and not choice.text.strip():
                message["content"] = None
            return _chat_choice(choice, message={"role": "assistant", "refusal": None} | message)
        role = {} if choice.index in self._started_choices else {"role": "assistant"}
        return _chat_choice(choice, delta=role | message)

    def whole(self, response: api.GenerateResponse) -> Json:
        choices = [self._choice(choice, streamed=False) for choice in response.choices]
        usage, head = _usage(response.usage, response.media), self._head_with(response.choices[0])
        return head | {"object": self.OBJECT, "choices": choices, "usage": usage}

    def _choice(self, choice: api.Choice, streamed: bool) -> Json:
        token_ids = {"token_ids": list(choice.token_ids)} if self._options.token_ids else {}
        return self._write_choice(choice, streamed) | token_ids

    def _head_with(self, choice: api.Choice) -> Json:
        """A chat has one prompt, so what is returned of it stands beside the choices."""
        return self._head | self._prompt_fields(choice)

    def _prompt_fields(self, choice: api.Choice) -> Json:
        fields: Json = {}
        if self._options.token_ids and choice.HasField("prompt"):
            fields["prompt_token_ids"] = list(choice.prompt.token_ids)
        if self._options.prompt_logprobs and choice.HasField("prompt"):
            fields["prompt_logprobs"] = [None, *map(_ranked, choice.prompt.logprobs[1:])]
        return fields

    def events(self, output: api.GenerateResponse, usage: api.Usage | None = None) -> bytes:
        """Writes a chunk for each choice, since many clients read only a chunk's first choice."""
        events = b"".join([self._event(choice, usage) for choice in output.choices])
        if not output.HasField("usage"):
            return events
        if self._include_usage:
            events += self._chunk([], _usage(output.usage, output.media))
        return events + END_OF_STREAM

    def _event(self, choice: api.Choice, usage: api.Usage | None) -> bytes:
        """Most chunks differ only in their text, and are filled into a template of the first."""
        special = choice.finish_reason or choice.reasoning or choice.logprobs or choice.tool_calls
        if usage or special or self._options.token_ids or choice.index not in self._started_choices:
            head, written = self._head_with(choice), self._choice(choice, streamed=True)
            chunk = self._chunk([written], usage and _usage(usage), head)
            self._started_choices.add(choice.index)
            return chunk
        if choice.index not in self._templates:
            blank = self._write_choice(api.Choice(index=choice.index, text="?"), streamed=True)
            self._templates[choice.index] = self._chunk([blank], None).rpartition(b'"?"')
        before, _, after = self._templates[choice.index]
        return before + encode_basestring_ascii(choice.text).encode() + after

    def _chunk(self, choices: list[Json], usage: Json | None, head: Json | None = None) -> bytes:
        chunk = (head or self._head) | {"object": self.CHUNK_OBJECT, "choices": choices}
        return sse_event(chunk | {"usage": usage} if self._include_usage else chunk)


class TextCompletion(ChatCompletion):
    """Writes one request's text completion, whole or as server-sent events."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, options: ResponseOptions) -> None:
        super().__init__(request_id, model, options)
        self._offsets: Counter[int] = Counter()

    def _head_with(self, choice: api.Choice) -> Json:
        return self._head

    def _write_choice(self, choice: api.Choice, streamed: bool) -> Json:
        columns: dict[str, list[object]] = defaultdict(list)
        echoed = choice.prompt if self._options.echo else api.ReturnedPrompt()
        for place, token in enumerate([*echoed.logprobs, *choice.logprobs]):
            chosen, *others = map(_logprob, (token.chosen, *token.top))
            # Parts of characters share a spelling, which then stands for the likeliest of them.
            top = {x["token"]: x["logprob"] for x in (chosen, *reversed(others))}
            is_predicted = place > 0 or not echoed.logprobs
            columns["tokens"].append(chosen["token"])
            columns["token_logprobs"].append(chosen["logprob"] if is_predicted else None)
            columns["top_logprobs"].append(dict(reversed(top.items())) if is_predicted else None)
            columns["text_offset"].append(self._offsets[choice.index])
            self._offsets[choice.index] += len(chosen["token"])
        return self._prompt_fields(choice) | {
            "index": choice.index,
            "text": echoed.text + choice.text,
            "logprobs": columns or None,
            "finish_reason": FINISH_REASONS.get(choice.finish_reason),
        }


def _ranked(token: api.TokenLogprobs) -> Json:
    """A prompt token and the likeliest in its place, by id, as vLLM writes them."""
    ranked = [(token.chosen.rank, token.chosen), *enumerate(token.top, 1)]
    return {
        str(entry.token_id): {
            "logprob": (own := _logprob(entry))["logprob"],
            "rank": rank,
            "decoded_token": own["token"],
        }
        for rank, entry in ranked
    }


def _chat_choice(choice: api.Choice, **content: Json) -> Json:
    logprobs = [
        _logprob(token.chosen) | {"top_logprobs": [_logprob(other) for other in token.top]}
        for token in choice.logprobs
    ]
    return {
        "index": choice.index,
        **content,
        "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        "finish_reason": FINISH_REASONS.get(choice.finish_reason),
    }


def _tool_call(call: api.ToolCall, streamed: bool) -> Json:
    function = {"arguments": call.arguments} | ({"name": call.name} if call.name else {})
    shape: Json = {"id": call.id, "type": "function"} if call.name else {}
    return shape | {"function": function} | ({"index": call.index} if streamed else {})


def _logprob(entry: api.Logprob) -> Json:
    text = entry.token.decode(errors="replace")
    # JSON has no infinity, and OpenAI's API uses this floor.
    return {"token": text, "logprob": max(entry.logprob, -9999.0), "bytes": list(entry.token)}


def _usage(usage: api.Usage, media: Sequence[api.MediaInfo] = ()) -> Json:
    files = {"media": list(map(media_info, media))} if media else {}
    drafts = {name: getattr(usage, name) for name in DRAFT_COUNTS}
    details = {"completion_tokens_details": drafts} if any(drafts.values()) else {}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens} | files,
    } | details
