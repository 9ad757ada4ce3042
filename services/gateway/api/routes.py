"""Puts the HTTP protocols' routes together."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from triptych.services.gateway.api.anthropic import messages
from triptych.services.gateway.api.anthropic.request import CountBody, MessagesBody
from triptych.services.gateway.api.cohere.rerank import Rerank, RerankBody
from triptych.services.gateway.api.cohere.score import Score, ScoreBody
from triptych.services.gateway.api.http.app import build_app
from triptych.services.gateway.api.http.auth import ADMIN_ROUTES
from triptych.services.gateway.api.http.batch_endpoint import BatchEndpoint
from triptych.services.gateway.api.http.routes import FORM, Route
from triptych.services.gateway.api.openai import completions, embeddings, extensions, transcriptions
from triptych.services.gateway.api.openai import request as bodies
from triptych.services.gateway.api.openai.batches import add_batch_routes
from triptych.services.gateway.api.openai.files import FILES_PATH, add_file_routes
from triptych.services.gateway.api.openai.models import add_model_routes
from triptych.services.gateway.api.openai.realtime.route import add_upgrade_hint, with_realtime
from triptych.services.gateway.api.openai.responses import Responses
from triptych.services.gateway.api.openai.responses_request import ResponsesBody
from triptych.services.gateway.api.page.routes import add_status_page
from triptych.services.gateway.call import Calls
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.jobs.batches import Batches
from triptych.services.runtime.state import open_state

POST_ROUTES = {
    "/v1/chat/completions": Route(
        bodies.ChatBody, completions.ChatCompletion, "OpenAI's chat completion"
    ),
    "/v1/completions": Route(
        bodies.TextBody, completions.TextCompletion, "OpenAI's text completion"
    ),
    "/v1/responses": Route(ResponsesBody, Responses, "OpenAI's response, not stored"),
    "/v1/messages": Route(MessagesBody, messages.Messages, "Anthropic's message"),
    "/v1/messages/count_tokens": Route(CountBody, messages.CountTokens, "A prompt's length"),
    "/v1/audio/transcriptions": Route(
        transcriptions.TranscriptionForm, transcriptions.Transcription, "A recording's text", FORM
    ),
    "/v1/audio/translations": Route(
        transcriptions.TranscriptionForm,
        transcriptions.Translation,
        "A recording's text, in English",
        FORM,
    ),
    "/v1/embeddings": Route(
        embeddings.EmbeddingsBody, embeddings.Embeddings, "A vector for each text, picture or page"
    ),
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank"), Route(RerankBody, Rerank, "Documents, best first")
    ),
    **dict.fromkeys(("/v1/score", "/score"), Route(ScoreBody, Score, "A score for each pair")),
    "/tokenize": Route(bodies.TokenizeBody, extensions.Tokenize, "A prompt's tokens"),
    "/detokenize": Route(bodies.DetokenizeBody, extensions.Detokenize, "Tokens' text"),
    "/encode": Route(bodies.EncodeBody, extensions.Encode, "A handle for each file"),
    "/v1/load_lora_adapter": Route(bodies.AdapterBody, extensions.LoadAdapter, "Loads an adapter"),
    "/v1/unload_lora_adapter": Route(
        bodies.AdapterBody, extensions.UnloadAdapter, "Removes an adapter"
    ),
}


def open_batches(calls: Calls) -> Batches | None:
    """A batch may use any route that a tenant may. A server with no `state` has none."""
    state = open_state(calls.settings)
    if not state:
        return None
    routes = {path: route for path, route in POST_ROUTES.items() if path not in ADMIN_ROUTES}
    return Batches(state, calls, {path: BatchEndpoint(r, state) for path, r in routes.items()})


def http_app(gateway: Gateway, batches: Batches | None = None) -> ASGIApp:
    others = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from a CDN.
    add_model_routes(others, gateway.models)
    add_file_routes(others, gateway.calls, batches)
    add_batch_routes(others, gateway.calls, batches)
    add_status_page(others, gateway)
    add_upgrade_hint(others)
    body_limits = {FILES_PATH: gateway.calls.settings.limits.file_bytes}
    return with_realtime(build_app(gateway, POST_ROUTES, others, body_limits), gateway)
