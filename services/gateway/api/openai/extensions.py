"""The POST routes that OpenAI lacks: tokenizing, encoding files, and loading adapters."""

import base64

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.api.http.json_answer import LazyList
from triptych.services.gateway.api.openai.completions import media_info
from triptych.services.gateway.api.openai.request import AdapterBody
from triptych.services.gateway.call import Call
from triptych.services.gateway.tasks.registry import DETOKENIZE, ENCODE, TOKENIZE


class Tokenize(Exchange):
    task = TOKENIZE

    async def start(self, call: Call) -> Json:
        tokens = list((await super().start(call)).token_ids)
        context_length = call.version.info().context_length
        return {"count": len(tokens), "max_model_len": context_length, "tokens": tokens}


class Detokenize(Exchange):
    task = DETOKENIZE

    def whole(self, response: str) -> Json:
        return {"prompt": response}


class Encode(Exchange):
    task = ENCODE

    def whole(self, response: api.EncodeResponse) -> Json:
        media = []
        for file in response.media:
            tensors = LazyList(
                {"shape": list(tensor.shape), "data": base64.b64encode(tensor.data).decode()}
                for tensor in file.embeddings
            )
            media.append(media_info(file.info) | {"handle": file.handle, "embeddings": tensors})
        return {"media": media, "encoded_units": response.usage.encoded_units}


class LoadAdapter(Exchange):
    """Changes the catalog itself, and so runs no task."""

    def __init__(self, body: AdapterBody) -> None:
        self._body = body

    async def start(self, call: Call) -> Json:
        body = self._body
        info = await call.models.load_adapter(body.lora_name, body.lora_path, body.model)
        return {"name": info.name, "digest": info.digest, "parts": list(info.parts)}


class UnloadAdapter(LoadAdapter):
    async def start(self, call: Call) -> Json:
        await call.models.unload_adapter(self._body.lora_name)
        return {"name": self._body.lora_name}
