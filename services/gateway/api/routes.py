"""The table of POST routes: each one's handler, and the body that it reads."""

from functools import partial
from typing import NamedTuple

from triptych.services.gateway.api.anthropic import messages
from triptych.services.gateway.api.anthropic.request import CountBody, MessagesBody
from triptych.services.gateway.api.cohere.rerank import RerankBody, rerank
from triptych.services.gateway.api.openai import completions, embeddings, responses, transcriptions
from triptych.services.gateway.api.openai import request as bodies
from triptych.services.gateway.api.openai.call import ErrorBody, HttpCall, HttpHandler
from triptych.services.gateway.api.openai.messages import StrictModel
from triptych.services.gateway.api.openai.response import request_error_body
from triptych.services.gateway.api.openai.responses_request import ResponsesBody


class Route(NamedTuple):
    handler: HttpHandler
    body: type[StrictModel]
    summary: str


async def _load_adapter(http: HttpCall) -> None:
    body = await http.read(bodies.AdapterBody, lambda body: body)
    loading = http.gateway.models.load_adapter(body.lora_name, body.lora_path, body.model)
    info = await http.call.finish(loading)
    await http.send({"name": info.name, "digest": info.digest, "parts": list(info.parts)})


async def _unload_adapter(http: HttpCall) -> None:
    body = await http.read(bodies.AdapterBody, lambda body: body)
    await http.call.finish(http.gateway.models.unload_adapter(body.lora_name))
    await http.send({"name": body.lora_name})


_FORM = transcriptions.TranscriptionForm
POST_ROUTES = {
    "/v1/chat/completions": Route(
        partial(completions.complete, bodies.ChatBody), bodies.ChatBody, "OpenAI's chat completion"
    ),
    "/v1/completions": Route(
        partial(completions.complete, bodies.TextBody), bodies.TextBody, "OpenAI's text completion"
    ),
    "/v1/responses": Route(responses.respond, ResponsesBody, "OpenAI's response, not stored"),
    "/v1/messages": Route(messages.create, MessagesBody, "Anthropic's message"),
    "/v1/messages/count_tokens": Route(messages.count_tokens, CountBody, "A prompt's length"),
    "/v1/audio/transcriptions": Route(
        partial(transcriptions.transcribe, False), _FORM, "A recording's text"
    ),
    "/v1/audio/translations": Route(
        partial(transcriptions.transcribe, True), _FORM, "A recording's text, in English"
    ),
    "/v1/embeddings": Route(embeddings.embed, embeddings.EmbeddingsBody, "A vector for each text"),
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank"), Route(rerank, RerankBody, "Documents, best first")
    ),
    "/tokenize": Route(completions.tokenize, bodies.TokenizeBody, "A prompt's tokens"),
    "/detokenize": Route(completions.detokenize, bodies.DetokenizeBody, "Tokens' text"),
    "/encode": Route(completions.encode, bodies.EncodeBody, "A handle for each file"),
    "/v1/load_lora_adapter": Route(_load_adapter, bodies.AdapterBody, "Loads an adapter"),
    "/v1/unload_lora_adapter": Route(_unload_adapter, bodies.AdapterBody, "Removes an adapter"),
}


def error_body_for(path: str) -> ErrorBody:
    return messages.error_body if path.startswith("/v1/messages") else request_error_body
