"""A sampling option's way from each API to the replica."""

import json
from dataclasses import fields

import pytest

from triptych.protos.internal import lm_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.sampling import BOUNDS, SamplingParams
from triptych.services.client.options import Options
from triptych.services.client.requests import generate_request
from triptych.services.gateway.api.kserve.tensors import Parameters
from triptych.services.gateway.api.openai.request import ChatBody, TextBody
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.sampling import default_sampling, read_sampling
from triptych.services.lm_protocol.wire import read_sampling_params, sampling_params_message

MODEL = api.ModelInfo(default_sampling=default_sampling({}), vocabulary_size=100)
API_FIELDS = set(api.Sampling.DESCRIPTOR.fields_by_name)
OPTIONS = {
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.25,
    "min_p": 0.125,
    "seed": -4,
    "presence_penalty": 1.0,
    "frequency_penalty": -1.0,
    "repetition_penalty": 2.0,
    "logit_bias": {5: -6.0},
    "allowed_token_ids": (7, 8),
}


def over_the_wire(params):
    data = sampling_params_message(params).SerializeToString()
    return read_sampling_params(lm_pb2.SamplingParams.FromString(data))


def over_http(body, **others):
    return body.model_validate_json(json.dumps(OPTIONS | others)).to_request()


@pytest.mark.parametrize(
    "message",
    [
        api.GenerateRequest(sampling=OPTIONS),
        generate_request("A", OPTIONS),
        over_http(ChatBody, messages=[]),
        over_http(TextBody, prompt="A"),
        over_http(Parameters),
    ],
    ids=["grpc", "client", "chat", "text", "kserve"],
)
def test_options_reach_the_replica(message):
    params = read_sampling(message.sampling, MODEL).sampling_params
    assert over_the_wire(params) == SamplingParams(**OPTIONS, seeded=True)


def test_derived_fields_and_zeros_that_are_not_neutral_reach_the_replica():
    assert over_the_wire(SamplingParams()) == SamplingParams()
    params = SamplingParams(
        top_logprobs=0,
        prompt_logprobs=0,
        scored_token_id=0,
        answer_start=1,
        choice=2,
        banned_token_ids=(3, 4),
        banned_until=5,
        bad_token_sequences=((6,), (7, 8)),
        bad_openings=((9,),),
        aligned_rows=10,
        pooling="last",
        pooled_token_ids=(4, 2),
    )
    assert over_the_wire(params) == params


def test_each_field_has_one_place_in_the_messages():
    derived = {each.name for each in fields(SamplingParams)} - API_FIELDS
    assert derived == set(lm_pb2.SamplingParams.DESCRIPTOR.fields_by_name) - {"options"}
    assert BOUNDS.keys() <= API_FIELDS


def test_the_client_and_the_chat_route_take_every_option():
    assert Options.__annotations__.keys() >= API_FIELDS
    assert ChatBody.model_fields.keys() >= API_FIELDS


@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        ("temperature", float("inf"), "a finite number, 0 or more, not inf"),
        ("temperature", float("nan"), "a finite number, 0 or more, not nan"),
        ("top_p", 0, "above 0 and at most 1, not 0"),
        ("top_k", -2, "positive, or 0 or -1 for all tokens, not -2"),
        ("logit_bias", {1: 0, 2: 101}, "from -100 to 100, not 101"),
        ("n", 0, "from 1 to 128, not 0"),
    ],
)
def test_a_value_out_of_bounds_is_refused_with_its_rule(name, value, rule):
    with pytest.raises(RequestError, match=f"{name}.*must be {rule}"):
        read_sampling(api.Sampling(**{name: value}), MODEL)


def test_the_defaults_that_a_version_1_resume_token_digests_keep_their_bytes():
    stored = "11000000000000f03f180021000000000000f03f51000000000000000069000000000000f03f"
    assert MODEL.default_sampling.SerializeToString().hex() == stored
