"""The HTTP routes for chat and text completions, tokenizing, and encoding media."""

import base64

from triptych.services.gateway.api.openai import request as bodies
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.call import HttpCall


async def complete(kind: type[bodies.CompletionBody], http: HttpCall) -> None:
    streams, options, request = await http.read(
        kind, lambda body: (body.stream, body.stream_options, body.to_request())
    )
    stream = await http.call.generate(request)
    shape = shapes.ChatCompletion if kind is bodies.ChatBody else shapes.TextCompletion
    model = request.model or http.gateway.model.info().name
    completion = shape(stream.id, model, options.include_usage)
    del request  # It can be large, and the response can take long.
    if not streams:
        return await http.send(completion.whole(await stream.whole()))
    usage = stream.usage if options.include_usage and options.continuous_usage_stats else None
    while not stream.delivered:
        events = completion.events(await stream.next_delta(), usage)
        await http.send_events(events, more=not stream.delivered)


async def tokenize(http: HttpCall) -> None:
    request = await http.read(bodies.TokenizeBody, bodies.TokenizeBody.to_request)
    tokens = list((await http.call.tokenize(request)).token_ids)
    context = http.gateway.model.info().context_length
    await http.send({"count": len(tokens), "max_model_len": context, "tokens": tokens})


async def encode(http: HttpCall) -> None:
    request = await http.read(bodies.EncodeBody, bodies.EncodeBody.to_request)
    response, media = await http.call.encode(request), []
    del request
    for file in response.media:
        tensors = [
            {"shape": list(tensor.shape), "data": base64.b64encode(tensor.data).decode()}
            for tensor in file.embeddings
        ]
        media.append(shapes.media_info(file.info) | {"handle": file.handle, "embeddings": tensors})
    await http.send({"media": media, "encoded_units": response.usage.encoded_units})
