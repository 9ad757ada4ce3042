"""An answer that loops is stopped where vLLM's rule stops it, on every route."""

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cluster import question, tokens_of
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client.requests import generate_request
from triptych.services.gateway.output.repetition import RepetitionDetector, repeats_verbatim

DETECTION = {"max_pattern_size": 4, "min_pattern_size": 2, "min_count": 3}
MESSAGES = [{"role": "user", "content": "Go"}]


def loops(tokens, max_pattern_size, min_pattern_size, min_count):
    sizes = range(max(1, min_pattern_size), max_pattern_size + 1)
    return any(tokens[-size * min_count :] == tokens[-size:] * min_count for size in sizes)


@given(
    st.lists(st.integers(0, 1), max_size=60),
    st.integers(0, 3),
    st.integers(3, 6),
    st.integers(2, 4),
)
def test_the_detector_agrees_with_the_definition(tokens, smallest, largest, count):
    options = {"max_pattern_size": largest, "min_pattern_size": smallest, "min_count": count}
    detector = RepetitionDetector(api.RepetitionDetection(**options))
    for end, token in enumerate(tokens, 1):
        assert detector.add(token) == loops(tokens[:end], **options)


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({}, 6, api.FINISH_REASON_REPETITION),
        ({"min_tokens": 9}, 9, api.FINISH_REASON_REPETITION),
        ({"max_tokens": 6}, 6, api.FINISH_REASON_LENGTH),
        ({"repetition_detection": {"max_pattern_size": 0}}, 500, api.FINISH_REASON_LENGTH),
    ],
)
def test_the_clients_option_stops_a_loop(cluster, options, length, reason):
    usual = {"max_tokens": 500, "logit_bias": {70: 100}, "repetition_detection": DETECTION}
    response = cluster.generate(generate_request("Go", usual | options))
    assert tokens_of(response) == [70] * length
    assert response.choices[0].finish_reason == reason


def test_a_resumed_stream_counts_the_earlier_copies(cluster):
    request = question("Go", max_tokens=50, logit_bias={70: 100}, repetition_detection=DETECTION)
    request.resume.token = next(iter(list(cluster.stream(request)))).resume_token
    request.resume.choices.add(token_ids=[70] * 4)
    rest = cluster.generate(request)
    assert tokens_of(rest) == [70] * 2
    assert rest.choices[0].finish_reason == api.FINISH_REASON_REPETITION


def test_every_http_route_reports_a_loop(cluster):
    def post(route, **body):
        body |= {"model": "tiny", "temperature": 0}
        body["repetition_detection"] = {"max_pattern_size": 100, "min_count": 2}
        response = httpx.post(f"{cluster.url}/v1/{route}", json=body, timeout=60)
        assert response.status_code == 200, response.text
        return response.json()

    forced = {"logit_bias": {70: 100}, "max_tokens": 9}
    chat = post("chat/completions", messages=MESSAGES, **forced)
    assert chat["choices"][0]["finish_reason"] == "repetition"
    assert post("completions", prompt="Go", **forced)["choices"][0]["finish_reason"] == "repetition"
    schema = {"type": "json_schema", "schema": {"const": "xy" * 100}}
    response = post("responses", input="Go", text={"format": schema})
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "repetition"}
    message = post("messages", messages=MESSAGES, max_tokens=300, output_config={"format": schema})
    assert message["stop_reason"] == "repetition"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_pattern_size", -1),
        ("max_pattern_size", 1025),
        ("min_pattern_size", 5),
        ("min_count", 1),
    ],
)
def test_a_bad_value_is_refused_by_name(cluster, field, value):
    body = {"messages": MESSAGES, "repetition_detection": DETECTION | {field: value}}
    response = httpx.post(f"{cluster.url}/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert f"repetition_detection.{field}" in response.text


@pytest.mark.parametrize(
    ("text", "is_copied"),
    [
        ("We left early. " + "Thank you. " * 6, True),
        ("and so we went on " * 5, True),
        ("Yes. It rains. Yes. It snows. Yes. It rains. It snows.", True),
        ("谢谢大家" * 6, True),
        (" ".join(f"The train from platform {n} leaves in ten minutes." for n in range(9)), False),
        ("Good morning, and welcome to the garden.", False),
    ],
)
def test_copies_differ_from_announcements(text, is_copied):
    assert repeats_verbatim(text) == is_copied
