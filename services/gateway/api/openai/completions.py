"""The HTTP routes for chat and text completions, tokenizing, and encoding media."""

import base64

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai import request as bodies
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.call import HttpCall


def read_completion(
    body: bodies.CompletionBody,
) -> tuple[bool, shapes.ResponseOptions, api.GenerateRequest]:
    """Returns whether to stream, what the response is to hold, and the request."""
    counts = body.stream_options
    options = shapes.ResponseOptions(
        include_usage=counts.include_usage,
        continuous_usage=counts.include_usage and counts.continuous_usage_stats,
        echo=isinstance(body, bodies.TextBody) and body.echo,
        token_ids=body.return_token_ids,
        prompt_logprobs=body.prompt_logprobs is not None,
    )
    return body.stream, options, body.to_request()


async def complete(kind: type[bodies.CompletionBody], http: HttpCall) -> None:
    streams, options, request = await http.read(kind, read_completion)
    if streams:
        http.keep_alive()
    stream, model = await http.generate(request)
    del request  # It can be large, and the response can take long.
    shape = shapes.ChatCompletion if kind is bodies.ChatBody else shapes.TextCompletion
    completion = shape(stream.id, model, options)
    if not streams:
        return await http.send(completion.whole(await stream.whole()))
    usage = stream.usage if options.continuous_usage else None
    await http.relay(stream, lambda delta: completion.events(delta, usage))


async def detokenize(http: HttpCall) -> None:
    body = await http.read(bodies.DetokenizeBody, lambda body: body)
    await http.send(
        {"prompt": await http.call.detokenize(api.GenerateRequest(**body.common()), body.tokens)}
    )


async def tokenize(http: HttpCall) -> None:
    request = await http.read(bodies.TokenizeBody, bodies.TokenizeBody.to_request)
    tokens = list((await http.call.tokenize(request)).token_ids)
    context = http.call.model.info().context_length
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
