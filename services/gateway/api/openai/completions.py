"""The HTTP routes of the task of generating."""

import base64

from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.request import (
    ChatBody,
    CompletionBody,
    EncodeBody,
    TokenizeBody,
)


async def complete(kind: type[CompletionBody], http: HttpCall) -> None:
    streams, options, request = await http.read(
        kind, lambda body: (body.stream, body.stream_options, body.to_request())
    )
    reply = await http.call.begin(request)
    shape = shapes.ChatCompletion if kind is ChatBody else shapes.TextCompletion
    completion = shape(
        reply.id, request.model or http.gateway.model.info().name, options.include_usage
    )
    del request
    if not streams:
        return await http.send(completion.whole(await reply.whole()))
    so_far = reply.usage if options.include_usage and options.continuous_usage_stats else None
    while not reply.delivered:
        events = completion.events(await reply.next_piece(), so_far)
        await http.send_events(events, more=not reply.delivered)


async def tokenize(http: HttpCall) -> None:
    request = await http.read(TokenizeBody, TokenizeBody.to_request)
    tokens = list((await http.call.tokenize(request)).token_ids)
    context = http.gateway.model.info().context_length
    await http.send({"count": len(tokens), "max_model_len": context, "tokens": tokens})


async def encode(http: HttpCall) -> None:
    response = await http.call.encode(await http.read(EncodeBody, EncodeBody.to_request))
    media = [
        shapes.media_info(file.info)
        | {
            "handle": file.handle,
            "embeddings": [
                {"shape": list(tensor.shape), "data": base64.b64encode(tensor.data).decode()}
                for tensor in file.embeddings
            ],
        }
        for file in response.media
    ]
    await http.send({"media": media, "encoded_units": response.usage.encoded_units})
