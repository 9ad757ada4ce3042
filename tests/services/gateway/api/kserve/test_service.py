"""The stock tritonclient against a cluster."""

import base64
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from support.cluster import chat
from support.tiny import picture, to_bytes
from triptych.protos.v1 import inference_pb2 as api

GREEDY = json.dumps({"temperature": "0", "max_tokens": 12})


def inputs(**values):
    tensors = []
    for name, value in values.items():
        is_flag = isinstance(value, bool)
        tensors.append(triton.InferInput(name, [1], "BOOL" if is_flag else "BYTES"))
        tensors[-1].set_data_from_numpy(np.array([value], dtype=bool if is_flag else object))
    return tensors


@pytest.fixture
def client(cluster):
    with triton.InferenceServerClient(cluster.address) as client:
        yield client


def test_it_streams_text_about_pictures_and_a_bad_request_fails_alone(cluster, client):
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put((result, error)))
    for id_, file in (("1", to_bytes(picture(1))), ("bad", b"text"), ("2", to_bytes(picture(2)))):
        tensors = inputs(
            text_input="Go", image=base64.b64encode(file), stream=True, sampling_parameters=GREEDY
        )
        client.async_stream_infer("tiny", tensors, request_id=id_, enable_empty_final_response=True)
    texts, errors, ended = {"1": "", "2": ""}, [], 0
    while ended + len(errors) < 3:
        result, error = results.get(timeout=60)
        if error:
            errors.append(error.message())
        elif result.get_response().parameters["triton_final_response"].bool_param:
            ended += 1
        else:
            texts[result.get_response().id] += result.as_numpy("text_output")[0].decode()
    client.stop_stream()
    assert "not an image" in errors[0]
    for id_, text in texts.items():
        assert text == cluster.generate(chat([("user", [picture(int(id_)), "Go"])])).choices[0].text


def test_a_whole_answer_follows_its_prompt_and_has_the_outputs_asked_for(cluster, client):
    flags = dict.fromkeys(("return_finish_reason", "return_num_output_tokens"), True)
    result = client.infer("tiny", inputs(text_input="Go", **flags), parameters={"temperature": 0})
    sampling = api.Sampling(temperature=0, max_tokens=16)
    expected = cluster.generate(api.GenerateRequest(prompt={"text": "Go"}, sampling=sampling))
    assert result.as_numpy("text_output")[0].decode() == "Go" + expected.choices[0].text
    assert result.as_numpy("finish_reason").tolist() == [b"length"]
    assert result.as_numpy("num_output_tokens").tolist() == [16]


def test_health_metadata_and_refusals(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny")
    assert not client.is_model_ready("other")
    assert client.get_server_metadata().name == "triptych"
    assert client.get_model_metadata("tiny").outputs[0].name == "text_output"
    for model, tensors, cause in (
        ("other", inputs(text_input="Go"), "not served here"),
        (
            "tiny",
            inputs(text_input="Go", return_logprobs=True),
            "return_logprobs: is not supported",
        ),
        ("tiny", inputs(text_input="Go", sampling_parameters='{"beams": 2}'), "beams"),
        ("tiny", inputs(stream=False), "text_input"),
    ):
        with pytest.raises(InferenceServerException, match=cause):
            client.infer(model, tensors)


def test_a_prompt_that_is_templated_already_is_not_wrapped_again(cluster, client):
    def infer(text, *seeds):
        files = np.array([base64.b64encode(to_bytes(picture(seed))) for seed in seeds], object)
        tensors = inputs(
            text_input=text,
            sampling_parameters=GREEDY,
            exclude_input_in_output=True,
            return_num_input_tokens=True,
        )
        if seeds:
            image = triton.InferInput("image", [len(seeds)], "BYTES")
            tensors.append(image.set_data_from_numpy(files))
        result = client.infer("tiny", tensors)
        return result.as_numpy("num_input_tokens")[0], result.as_numpy("text_output")[0].decode()

    def as_chat(*parts):
        response = cluster.generate(chat([("user", parts)]))
        return response.usage.prompt_tokens, response.choices[0].text

    templated = "<|im_start|>user\n{}<end_of_utterance>\n<|im_start|>assistant:".format
    assert infer(templated("Go")) == as_chat("Go")
    both = infer(templated("Is <image> like <image>?"), 1, 2)
    assert both == as_chat("Is ", picture(1), " like ", picture(2), "?")
    for text in (templated("Go"), "<image><image>"):
        with pytest.raises(InferenceServerException, match="<image> once for each of its 1 files"):
            infer(text, 1)
