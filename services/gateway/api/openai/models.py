"""The GET routes that describe the models which the caller's tenant may use."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from triptych.protos.v1.inference_pb2 import ModelInfo
from triptych.services.gateway.catalog.catalog import ModelCatalog
from triptych.services.gateway.catalog.view import ModelView
from triptych.services.gateway.tasks.registry import TOKENIZE


def add_model_routes(app: FastAPI, catalog: ModelCatalog) -> None:
    started = int(time.time())

    def visible(request: Request) -> ModelView:
        return catalog.view(request.auth.models)

    def card(info: ModelInfo, name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "triptych",
            "max_model_len": info.context_length,
            "parent": info.name if name in info.adapters else None,
        }

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        cards = []
        for version in visible(request).current().values():
            info = await version.full_info()
            cards += [card(info, name) for name in (*version.settings.names, *info.adapters)]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        info = await visible(request).info(name)
        return JSONResponse(card(info, name or info.name))

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str = "") -> Response:
        slot = await visible(request).resolve(model, TOKENIZE.needs)
        return JSONResponse(slot.serving().handler(TOKENIZE).tokenizer_config)
