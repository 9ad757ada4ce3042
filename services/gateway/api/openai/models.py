"""The GET routes that describe the served models."""

import time

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from triptych.protos.v1.inference_pb2 import ModelInfo
from triptych.services.gateway.catalog.catalog import ModelCatalog
from triptych.services.gateway.tasks.registry import TOKENIZE


def add_model_routes(app: FastAPI, catalog: ModelCatalog) -> None:
    started = int(time.time())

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
    async def models() -> Response:
        cards = []
        for version in catalog.current().values():
            info = await version.full_info()
            cards += [card(info, name) for name in (*version.settings.names, *info.adapters)]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        info = await catalog.info(name)
        return JSONResponse(card(info, name or info.name))

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str = "") -> Response:
        slot = await catalog.resolve(model, TOKENIZE.needs)
        return JSONResponse(slot.serving().handler(TOKENIZE).tokenizer_config)
