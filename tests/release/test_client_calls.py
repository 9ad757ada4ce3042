"""What both clients send for each option, and raise for each error, seen by a stand-in gateway."""

import functools
import inspect
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from google.rpc import status_pb2
from grpc_status import rpc_status

import triptych
from triptych import image, message, video
from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1 import inference_pb2_grpc

from .facts import DATA, pinned

# By methods: an option, a value, the field that it sets, and its JSON there if that differs.
OPTIONS = json.loads((DATA / "client-options.json").read_text())
FIRST_ARGUMENTS = {
    "generate": "Hi",
    "stream": "Hi",
    "encode": [b"file"],
    "transcribe": b"sound",
    "embed": "Hi",
}


class Gateway(inference_pb2_grpc.InferenceServicer):
    def __init__(self):
        self.requests, self.failures = [], []

    def _answer(self, request, context, reply):
        self.requests.append(request)
        self.metadata = dict(context.invocation_metadata())
        if self.failures:
            code, detail = self.failures.pop()
            status = status_pb2.Status(code=code.value[0], message="why")
            status.details.add().Pack(detail)
            trailers = rpc_status.to_status(status).trailing_metadata
            context.set_trailing_metadata((*trailers, ("retry-after", "7")))
            context.abort(code, "why")
        return reply

    def Generate(self, request, context):
        return self._answer(request, context, api.GenerateResponse(request_id="7"))

    def GenerateStream(self, request, context):
        yield self.Generate(request, context)

    def Encode(self, request, context):
        tensor = {"shape": [1, 1], "data": b"\0\0\x80\x3f"}
        media = {"handle": "triptych:1:a", "info": {"units": 1}, "embeddings": [tensor]}
        return self._answer(request, context, api.EncodeResponse(media=[media]))

    def Transcribe(self, request, context):
        return self._answer(request, context, api.Transcript(text="said"))

    def Embed(self, request, context):
        return self._answer(request, context, api.EmbedResponse(embeddings=[{"values": [1, 2]}]))

    def GetModelInfo(self, request, context):
        return self._answer(request, context, api.ModelInfo(name="served"))


@pytest.fixture
def gateway():
    with ThreadPoolExecutor(1) as threads:
        server, gateway = grpc.server(threads), Gateway()
        inference_pb2_grpc.add_InferenceServicer_to_server(gateway, server)
        gateway.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield gateway
        server.stop(None).wait()


@pytest.fixture(params=["Client", "AsyncClient"])
async def call(request, gateway, monkeypatch):
    """Calls a method by its name, in the way of either client. A stream becomes a list."""
    monkeypatch.setenv("TRIPTYCH_API_KEY", "first,second")

    async def plainly(client, method, *arguments, **options):
        result = getattr(client, method)(*arguments, timeout=60, **options)
        assert not inspect.isawaitable(result)
        return list(result) if method == "stream" else result

    async def awaited(client, method, *arguments, **options):
        result = getattr(client, method)(*arguments, timeout=60, **options)
        return [piece async for piece in result] if method == "stream" else await result

    if request.param == "Client":
        with triptych.Client(gateway.address) as client:
            yield functools.partial(plainly, client)
    else:
        async with triptych.AsyncClient(gateway.address) as client:
            yield functools.partial(awaited, client)


@pytest.mark.parametrize("method", FIRST_ARGUMENTS)
async def test_each_option_reaches_its_field(gateway, call, method):
    groups = [rows for methods, rows in OPTIONS.items() if method in methods.split()]
    for option, value, path, *changed in (row for rows in groups for row in rows):
        await call(method, FIRST_ARGUMENTS[method], **{option: value})
        sent = MessageToDict(gateway.requests[-1], preserving_proto_field_name=True)
        found = functools.reduce(dict.get, path.split("."), sent)
        assert found == (changed[0] if changed else value), option
    with pytest.raises(TypeError):
        await call(method, FIRST_ARGUMENTS[method], no_such_option=1)


@pytest.mark.parametrize("method", ["generate", "stream"])
async def test_the_options_that_json_cannot_spell_reach_their_fields(gateway, call, method):
    choice = api.ToolChoice(mode="MODE_REQUIRED", names=["a"], single=True)
    await call(method, "Hi", logit_bias={65: -1.5}, tool_choice=choice)
    [sent] = gateway.requests
    assert (dict(sent.sampling.logit_bias), sent.tool_choice) == ({65: -1.5}, choice)


async def test_each_method_returns_what_it_did(gateway, call):
    assert await call("generate", "Hi") == api.GenerateResponse(request_id="7")
    assert await call("stream", "Hi") == [api.GenerateResponse(request_id="7")]
    assert await call("transcribe", b"sound") == api.Transcript(text="said")
    assert await call("model_info") == api.ModelInfo(name="served")
    rows = await call("embed", ["Hi"])
    assert (rows.tolist(), rows.dtype) == ([[1, 2]], "float32")
    [handle] = await call("encode", [b"file"], embeddings=True)
    assert isinstance(handle, triptych.Handle)
    assert (handle.url, handle.info.units, handle.file) == ("triptych:1:a", 1, image(b"file"))
    assert [embedding.tolist() for embedding in handle.embeddings] == [[[1]]]
    assert gateway.metadata["authorization"] == "Bearer first"


async def test_each_kind_of_prompt_makes_the_same_messages(gateway, call, tmp_path):
    (path := tmp_path / "file").write_bytes(b"file")
    url = "data:;base64,AAAA"
    high = {"image": {"data": b"file", "detail": "DETAIL_HIGH"}}
    parts = [
        (str(path), {"text": str(path)}),
        (path, high),
        (b"file", high),
        (image(str(path)), high),
        (image(url, "low"), {"image": {"url": url, "detail": "DETAIL_LOW"}}),
        (image("triptych:1:a"), {"handle": "triptych:1:a"}),
        (video(path), {"video": {"data": b"file"}}),
        (video(url), {"video": {"url": url}}),
    ]
    for given, part in parts:
        expected = api.Message(role="user", content=[part])
        whole = api.GenerateRequest(messages=[expected])
        for prompt in (given, [given], [message("user", given)], whole):
            await call("generate", prompt)
            assert list(gateway.requests[-1].messages) == [expected]


@pytest.mark.parametrize("method", ["generate", "stream"])
async def test_a_handles_file_is_sent_only_once_it_is_missed(gateway, call, method):
    handles = await call("encode", [b"file"])
    lost = api.ErrorDetail(reason="REASON_MEDIA_NOT_FOUND", missing_media=[0])
    gateway.failures.append((grpc.StatusCode.NOT_FOUND, lost))
    await call(method, handles)
    first, second = (request.messages[0].content[0] for request in gateway.requests[1:])
    assert (first, second.image.data) == (api.Part(handle="triptych:1:a"), b"file")


async def test_each_error_keeps_its_class_and_attributes(gateway, call):
    errors = {}
    for code, status, kind in map(str.split, pinned("client-errors.txt")):
        detail = api.ErrorDetail(reason=f"REASON_{code.upper()}", field="a", missing_media=[2])
        gateway.failures.append((grpc.StatusCode[status], detail))
        with pytest.raises(getattr(triptych, kind), match="why") as raised:
            await call("generate", "Hi")
        assert (raised.value.code, raised.value.field) == (code, "a")
        errors[code] = raised.value
    assert errors["overloaded"].retry_after == 7
    assert list(errors["media_not_found"].missing) == [2]
