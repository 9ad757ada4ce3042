import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_status import rpc_status

from support import tiny
from support.cluster import chat, local_cluster, question, tokens_of
from triptych.protos.v1 import inference_pb2 as api

Detail = api.ErrorDetail


def refusal(cluster, request):
    with pytest.raises(grpc.RpcError) as caught:
        list(cluster.stream(request))
    status, detail = rpc_status.from_call(caught.value), Detail()
    assert status.details[0].Unpack(detail)
    return detail.reason, detail.field, status.message


def test_a_stream_adds_up_to_the_whole_answer(cluster):
    request = question(tiny.picture(1), "What?", max_tokens=40, logprobs=True)
    merged, pieces = api.Choice(), list(cluster.stream(request))
    for piece in pieces:
        text = merged.text + piece.choices[0].text
        merged.MergeFrom(piece.choices[0])
        merged.text = text
    assert merged == cluster.generate(request).choices[0]
    assert merged.finish_reason == api.FINISH_REASON_LENGTH
    assert [piece.HasField("usage") for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_a_stop_string_ends_the_answer(cluster):
    text = cluster.generate(question("Go on", max_tokens=60)).choices[0].text
    stop = text[20:24]
    [choice] = cluster.generate(question("Go on", max_tokens=1900, stop=[stop])).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], api.FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("request_", "reason", "field"),
    [
        (chat([]), Detail.REASON_INVALID_REQUEST, "messages"),
        (chat([("robot", ["hi"])]), Detail.REASON_INVALID_REQUEST, "messages[0].role"),
        (question("hi", temperature=float("nan")), Detail.REASON_INVALID_REQUEST, "temperature"),
        (question("hi", top_p=-0.5), Detail.REASON_INVALID_REQUEST, "top_p"),
        (question("hi", max_tokens=0), Detail.REASON_INVALID_REQUEST, "max_tokens"),
        (question("hi", top_logprobs=2), Detail.REASON_INVALID_REQUEST, "top_logprobs"),
        (question("hi", stop=["a" * 257]), Detail.REASON_INVALID_REQUEST, "stop"),
        (question("hi", b"junk"), Detail.REASON_INVALID_MEDIA, "messages[0].content[1]"),
        (question("hi", max_tokens=2048), Detail.REASON_CONTEXT_LENGTH_EXCEEDED, "messages"),
        (question(*[tiny.picture(0)] * 9), Detail.REASON_CONTEXT_LENGTH_EXCEEDED, "messages"),
        (api.GenerateRequest(model="other"), Detail.REASON_MODEL_NOT_FOUND, "model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_are_typed(cluster, request_, reason, field):
    assert refusal(cluster, request_)[:2] == (reason, field)


def test_a_ten_megabyte_picture_passes(cluster):
    file = tiny.to_bytes(tiny.picture(0, 2000, 1800), "BMP")
    assert len(file) > 10 << 20
    assert len(tokens_of(cluster.generate(question(file)))) == 12


def test_health_and_reflection(cluster):
    names = ProtoReflectionDescriptorDatabase(cluster.channel).get_services()
    assert {"triptych.v1.Inference", "triptych.v1.Admin", "grpc.health.v1.Health"} <= set(names)
    for replica in cluster.status().replicas:
        with grpc.insecure_channel(replica.address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert reply.status == reply.SERVING


def test_defaults_and_end_tokens_come_from_the_generation_config(tmp_path):
    folder = tiny.write_text_model(tmp_path)
    with local_cluster(folder) as cluster:
        greedy = tokens_of(cluster.generate(question("hi")))
        assert "takes only text" in refusal(cluster, question(tiny.picture(0)))[2]
    config = (
        f'{{"do_sample": true, "top_k": 1, "temperature": 5, "eos_token_id": [2, {greedy[4]}]}}'
    )
    (folder / "generation_config.json").write_text(config)
    with local_cluster(folder) as cluster:
        info = cluster.inference.GetModelInfo(api.GetModelInfoRequest())
        assert (info.default_sampling.temperature, info.modalities) == (5, ["text"])
        response = cluster.generate(chat([("user", ["hi"])], temperature=None, max_tokens=None))
        assert tokens_of(response) == greedy[: greedy.index(greedy[4]) + 1]
        assert response.choices[0].finish_reason == api.FINISH_REASON_STOP
        assert tokens_of(cluster.generate(question("hi", temperature=None))) == greedy
        assert (
            tokens_of(cluster.generate(question("hi", temperature=None, top_k=0, seed=1))) != greedy
        )
