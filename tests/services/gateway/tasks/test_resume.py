"""Resuming over plain gRPC, as the author of another client would, and what is refused."""

import json
import random
from pathlib import Path

import grpc
import pytest
from grpc_status import rpc_status

from support import tiny
from support.adapters import write_adapter
from support.cluster import local_cluster, question, tokens_of
from triptych.protos.v1 import admin_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.tasks.resume import ResumeToken


def begun(cluster, request):
    """Returns the whole answer's tokens, and gives the request its stream's resume token."""
    pieces = list(cluster.stream(request))
    assert not any(piece.resume_token for piece in pieces[1:])
    request.resume.token = pieces[0].resume_token
    return [token for piece in pieces for token in tokens_of(piece)]


def refusal(cluster, request):
    with pytest.raises(grpc.RpcError) as caught:
        list(cluster.stream(request))
    status, detail = rpc_status.from_call(caught.value), api.ErrorDetail()
    status.details[0].Unpack(detail)
    assert detail.reason == detail.REASON_INVALID_REQUEST, status.message
    return status.message


def forged(request, **changes):
    request.resume.token = json.dumps(json.loads(request.resume.token) | changes).encode()
    return request


def test_the_rest_follows_the_clients_tokens_and_not_a_second_draw(cluster):
    """So nothing is lost or doubled where another replica would have drawn other tokens."""
    request = question("Go", max_tokens=12)
    other = [token + 1 for token in begun(cluster, request)[:5] if token < 300] or [50]
    prompt = [*cluster.inference.Tokenize(request).token_ids, *other]
    request.resume.choices.add(token_ids=other)
    rest = cluster.generate(request)
    sampling = {"temperature": 0, "max_tokens": 12 - len(other), "ignore_eos": True}
    plain = api.GenerateRequest(prompt={"token_ids": prompt}, sampling=sampling)
    assert tokens_of(rest) == tokens_of(cluster.generate(plain))
    assert rest.usage.completion_tokens == 12


def test_a_finished_answer_gets_only_its_usage(cluster):
    request = question("Go")
    tokens = begun(cluster, request)
    request.resume.choices.add(token_ids=tokens, finished=True)
    [piece] = cluster.stream(request)
    assert (list(piece.choices), piece.usage.completion_tokens) == ([], 12)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ([{"token_ids": [50, 10**6]}], "resume.choices[0].token_ids: token ids must be below"),
        ([{"token_ids": [50] * 13}], "resume.choices[0].token_ids: must be at most 12, not 13"),
        ([{"token_ids": [50, 60, 50]}], "the answer ends after 2 of these 3 tokens"),
        ([{"token_ids": [50] * 12}], "resume.choices[0].finished: must be true"),
        ([{"token_ids": [50], "finished": True}], "resume.choices[0].finished: must be false"),
        ([{"index": 1}], "resume.choices[0].index: must be below 1"),
        ([{}, {}], "resume.choices[1].index"),
    ],
)
def test_tokens_that_cannot_have_come_are_refused(cluster, choices, cause):
    request = question("Go", stop_token_ids=[60])
    begun(cluster, request)
    request.resume.MergeFrom(api.Resume(choices=choices))
    assert cause in refusal(cluster, request)


def test_tokens_that_break_the_grammar_are_refused(cluster):
    request = question("Go", ignore_eos=False, max_tokens=100)
    request.tools.add(name="look", parameters='{"type": "object"}')
    request.tool_choice.mode = api.ToolChoice.MODE_REQUIRED
    tokens, draw = begun(cluster, request), random.Random(0)
    for count in range(0, min(len(tokens), 60), 6):
        junk = [draw.randrange(len(tiny.SPECIAL), 300) for _ in range(30)]
        del request.resume.choices[:]
        request.resume.choices.add(token_ids=[*tokens[:count], 1, *junk])
        assert "its grammar failed" in refusal(cluster, request)


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"seed": 1 << 63}, {"request_id": "a\n"}, {"cached_tokens": -1}]
)
def test_a_damaged_token_is_refused(cluster, change):
    begun(cluster, request := question("Go"))
    assert "is not the resume_token" in refusal(cluster, forged(request, **change))
    for data in (b"", b"\xff" * 9, b"[" * 10**6):
        request.resume.token = data
        assert "is not the resume_token" in refusal(cluster, request)


def test_a_token_claims_no_more_than_the_prompt_has(cluster):
    begun(cluster, request := question("Go"))
    usage = cluster.generate(forged(request, cached_tokens=1 << 40, encoded_units=9)).usage
    assert usage.encoded_units == 0 and usage.cached_tokens <= usage.prompt_tokens


def test_another_prompt_or_file_is_refused(cluster):
    begun(cluster, first := question(tiny.picture(1), "Go"))
    for request in (question(tiny.picture(2), "Go"), question(tiny.picture(1), "Stop")):
        request.resume.token = first.resume.token
        assert "the prompt or a file has changed" in refusal(cluster, request)


def test_other_weights_are_refused(cluster, tmp_path):
    begun(cluster, request := question("Go"))
    with local_cluster(tiny.write_vision_model(tmp_path, seed=1), "epd") as upgraded:
        assert "the model or adapter has changed" in refusal(upgraded, request)


def test_an_adapter_that_was_replaced_is_refused(cluster, reference, tmp_path):
    def load(seed):
        write_adapter(reference, folder := tmp_path / str(seed), ["gate_proj"], seed)
        cluster.admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="tuned", source=str(folder)))

    (request := question("Go")).model = "tuned"
    load(0)
    try:
        tokens = begun(cluster, request)
        request.resume.choices.add(token_ids=tokens[:4])
        assert tokens_of(cluster.generate(request)) == tokens[4:]
        load(1)
        assert "the model or adapter has changed" in refusal(cluster, request)
    finally:
        cluster.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="tuned"))


def test_a_token_of_the_first_format_is_read():
    token = ResumeToken.parse(Path(__file__).with_name("version-1.resume-token").read_bytes())
    assert (token.request_id, token.seed, token.cached_tokens) == ("abc", -7, 16)
