"""Structured output through a whole cluster."""

import json
import re
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest

from support.cluster import chat, local_cluster, paused, question, tokens_of
from support.schemas import SCHEMAS
from support.tiny import picture
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.tasks.registry import GENERATE


def constrained(*parts, seed=0, **constraint):
    request = chat([("user", parts or ["Go"])], temperature=1, seed=seed, max_tokens=400)
    request.constraint.CopyFrom(api.Constraint(**constraint))
    return request


def post(cluster, **fields):
    body = {"messages": [{"role": "user", "content": "Go"}], "seed": 1, "max_tokens": 200} | fields
    return httpx.post(f"{cluster.url}/v1/chat/completions", json=body, timeout=60)


def test_200_generations_over_20_schemas_validate(cluster):
    cases = [(schema, seed) for schema in SCHEMAS for seed in range(10)]
    responses = cluster.together(constrained(seed=n, json_schema=json.dumps(s)) for s, n in cases)
    for (schema, _), response in zip(cases, responses, strict=True):
        assert response.choices[0].finish_reason == api.FINISH_REASON_STOP
        checker = jsonschema.FormatChecker(["uuid", "ipv4"])
        jsonschema.validate(json.loads(response.choices[0].text), schema, format_checker=checker)
    assert len({response.choices[0].text for response in responses}) > 120


def test_a_grammar_survives_the_loss_of_its_decode_replica(vision_model, cluster):
    schema = {"type": "array", "items": SCHEMAS[0], "minItems": 8, "maxItems": 8}
    request = constrained(picture(1), "Go", json_schema=json.dumps(schema))
    pools = {"encoder": {}, "prefill": {}, "decode": {"replicas": 2}}
    with local_cluster(vision_model, pools=pools) as own, own.losing_a_decoder(after=40):
        response = own.generate(request)
    jsonschema.validate(json.loads(response.choices[0].text), schema)
    assert tokens_of(response) == tokens_of(cluster.generate(request))


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/[a-c]{2} é"}}, r"\d{3}/[a-c]{2} é"),
        ({"guided_choice": ["yes", 'a "no"', "🚀"]}, 'yes|a "no"|🚀'),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, r"\(*x\)*"),
        ({"guided_grammar": 'root ::= "a" [0-9] ("b" | "c")'}, "a[0-9][bc]"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r"(?s)\{.*"),
        ({"guided_choice": ["a"], "min_tokens": 9}, "a"),
    ],
)
def test_each_kind_of_constraint_holds(cluster, fields, pattern):
    for choice in post(cluster, n=4, **fields).json()["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])


def test_openais_client_parses_a_pydantic_model(cluster):
    class Wheel(pydantic.BaseModel):
        flat: bool

    class Car(pydantic.BaseModel):
        colour: Literal["red", "blue"]
        seats: int = pydantic.Field(ge=1, le=9)
        spare: Wheel | None

    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")
    messages = [{"role": "user", "content": "A car"}]
    reply = client.chat.completions.parse(model="tiny", messages=messages, response_format=Car)
    assert isinstance(reply.choices[0].message.parsed, Car)
    messages += [reply.choices[0].message, {"role": "user", "content": "Again"}]
    assert client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "(a"}, "regex"),
        ({"guided_regex": "(" * 5000 + "a" + ")" * 5000}, "regex"),
        ({"guided_grammar": "start: nothing"}, "grammar"),
        ({"guided_grammar": "start: " + "(" * 20000 + '"a"' + ")" * 20000}, "grammar"),
        ({"guided_grammar": "root ::= " + "(" * 20000}, "grammar"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "json_schema"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"guided_json": {"$ref": "file:///no/such/schema.json"}}, "json_schema"),
        ({"guided_json": "{"}, "json_schema"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "structured_outputs"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_grammar_is_the_clients_error(cluster, fields, param):
    response = post(cluster, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_grammar_that_would_crash_a_process_fails_alone(cluster):
    chain = [f"rule{n}: rule{n + 1}" for n in range(30_000)]
    for grammar in (
        "\n".join(["start: rule0", *chain, 'rule30000: "a"']),
        f"start: /{'a?' * 60_000}/",
    ):
        assert "too large or too deep" in post(cluster, guided_grammar=grammar).text
    assert post(cluster, guided_choice=["new"]).is_success
    assert len(tokens_of(cluster.generate(question("Go")))) == 12


@pytest.mark.parametrize("where", ["gateway", "decode"])
def test_compiling_stalls_no_other_stream(cluster, where):
    service = cluster.service(where)
    slow = (
        (service.gateway.model.handler(GENERATE)._grammar_validator, "_ask_worker")
        if where == "gateway"
        else (service._grammars, "_compiled")
    )
    with paused(*slow) as compiling:
        waiting = cluster.generate.future(constrained(regex=f"[{where}]{{3}}"))
        assert compiling.wait(60)
        assert len(tokens_of(cluster.generate(question("Go")))) == 12
    assert len(waiting.result().choices[0].text) == 3
