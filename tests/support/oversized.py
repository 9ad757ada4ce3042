"""A request past each of the default limits."""

import base64
import json

import grpc
import httpx
from PIL import Image

from support.cluster import question
from support.tiny import picture, to_bytes
from triptych.protos.v1 import inference_pb2 as api

MB = 1 << 20


def image_part(file):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:;base64,{base64.b64encode(file).decode()}"},
    }


def body(content, **fields):
    return json.dumps({"messages": [{"role": "user", "content": content}]} | fields).encode()


def over_http(cluster, content):
    headers = {}
    if isinstance(whole := content, bytes):  # httpx is slow to send one large piece.
        headers["content-length"] = str(len(whole))
        content = (whole[at : at + MB] for at in range(0, len(whole), MB))
    url = f"{cluster.url}/v1/chat/completions"
    response = httpx.post(url, content=content, headers=headers, timeout=120)
    assert 400 <= response.status_code < 500, response.text
    return response.json()["error"]["message"]


def over_grpc(cluster, data):
    try:
        cluster.channel.unary_unary("/triptych.v1.Inference/Generate")(data, timeout=120)
    except grpc.RpcError as error:
        return error.details()


def cases(scale=1):
    """Name, sender, a maker of what to send, and the cause. `scale` swells what can be swollen."""
    bomb, dot = to_bytes(Image.new("1", (12_000, 12_000))), to_bytes(picture(0, 2, 2))
    big = to_bytes(Image.new("1", (10_000, 10_000)))
    many = 200_000 * scale

    def wire(*parts, **options):
        return lambda: question(*parts, **options).SerializeToString()

    empty_message = api.GenerateRequest(messages=[{}]).SerializeToString()
    return [
        ("bytes, HTTP", over_http, lambda: bytes(129 * MB), "limits.request_mb"),
        ("bytes, chunked", over_http, lambda: (bytes(MB) for _ in range(129)), "limits.request_mb"),
        ("bytes, gRPC", over_grpc, lambda: bytes(129 * MB), "larger than max"),
        ("pixels", over_http, lambda: body([image_part(bomb)]), "limits.pixels"),
        ("media", over_grpc, wire(*[dot] * 129, low=True), "limits.media"),
        ("media tokens", over_grpc, wire(*[big] * 100), "exceed the context length"),
        ("characters", over_http, lambda: body("a " * many * 5), "characters exceed"),
        ("tokens", over_grpc, wire("x y" * 40_000), "exceed the context length"),
        ("answer", over_grpc, wire("Hi", max_tokens=10**9), "exceed the context length"),
        ("nesting", over_http, lambda: b"[" * many * 10, "limits.json_depth"),
        ("values", over_http, lambda: b'{"metadata": [%b0]}' % (b"0," * many * 5), "limits.values"),
        ("strings", over_http, lambda: b'{"stop": [%b""]}' % (b'"",' * many * 2), "limits.values"),
        ("fields, gRPC", over_grpc, lambda: empty_message * many * 5, "limits.values"),
    ]
