"""KServe's v2 protocol, as Triton's own client reads it from the wire."""

import base64
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton

from .checkpoint import picture
from .facts import assert_kept
from .processes import API_KEY, MODEL, bearer

HEADERS = dict(bearer(API_KEY))
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
EXTRAS = ("finish_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens")


@pytest.fixture
def kserve(apart):
    direct = [("grpc.enable_http_proxy", 0)]
    with triton.InferenceServerClient(apart.address, channel_args=direct) as client:
        yield client


def tensors(**values):
    def tensor(name, value):
        kind, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
        return triton.InferInput(name, [1], kind).set_data_from_numpy(np.array([value], dtype))

    return [tensor(*item) for item in values.items()]


def test_the_server_and_the_model_describe_themselves(kserve):
    assert kserve.is_server_live() and kserve.is_server_ready()
    assert kserve.is_model_ready(MODEL, headers=HEADERS)
    assert not kserve.is_model_ready("another", headers=HEADERS)
    server = kserve.get_server_metadata(headers=HEADERS)
    assert server.name == "triptych" and server.version
    model = kserve.get_model_metadata(MODEL, headers=HEADERS)
    assert (model.name, model.platform, model.versions) == (MODEL, "triptych", ["1"])
    kinds = {"input": model.inputs, "output": model.outputs}
    facts = (
        f"{kind} {t.name}: {t.datatype} {list(t.shape)}" for kind in kinds for t in kinds[kind]
    )
    assert_kept("kserve.txt", facts)


def test_a_whole_answer_has_every_output(apart, kserve):
    inputs = tensors(
        text_input="What?",
        image=base64.b64encode(picture()),
        sampling_parameters=json.dumps(GREEDY),
        exclude_input_in_output=True,
        **{f"return_{name}": True for name in EXTRAS},
    )
    result = kserve.infer(MODEL, inputs, request_id="7", headers=HEADERS)
    expected = apart.client.generate([picture(), "What?"], logprobs=True, **GREEDY)
    [choice], head = expected.choices, result.get_response()
    assert (head.id, head.model_name, head.model_version) == ("7", MODEL, "1")
    assert {name: result.as_numpy(name)[0] for name in ("text_output", *EXTRAS)} == {
        "text_output": choice.text.encode(),
        "finish_reason": b"length",
        "cumulative_logprob": pytest.approx(sum(t.chosen.logprob for t in choice.logprobs), 1e-3),
        "num_input_tokens": expected.usage.prompt_tokens,
        "num_output_tokens": 6,
    }


def test_an_answer_begins_with_its_prompt_and_has_16_tokens_by_default(kserve):
    inputs = tensors(text_input="Once", return_num_output_tokens=True)
    result = kserve.infer(MODEL, inputs, parameters={"ignore_eos": True}, headers=HEADERS)
    assert result.as_numpy("text_output")[0].startswith(b"Once")
    assert result.as_numpy("num_output_tokens")[0] == 16


def test_a_stream_carries_pieces_and_errors(kserve):
    results, errors = queue.Queue(), queue.Queue()
    common = {"text_input": "Once", "sampling_parameters": json.dumps(GREEDY)}
    kserve.start_stream(
        lambda result, error: errors.put(error) if error else results.put(result), headers=HEADERS
    )
    kserve.async_stream_infer("another", tensors(stream=True, **common))
    kserve.async_stream_infer(MODEL, tensors(stream=True, **common))
    kserve.stop_stream()
    whole = kserve.infer(MODEL, tensors(**common), headers=HEADERS).as_numpy("text_output")[0]
    assert b"Once" + b"".join(r.as_numpy("text_output")[0] for r in results.queue) == whole
    assert results.queue[-1].get_response().parameters["triton_final_response"].bool_param
    assert errors.qsize() == 1
