"""The options, flags and routes that programs written for vLLM use."""

import httpx
import jsonschema
import pytest
import torch

from support import tiny
from support.cluster import local_cluster
from support.processes import served
from support.reference import Reference
from triptych import Client
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GO = [{"role": "user", "content": "Go"}]
PROMPT = list(range(60, 90))


@pytest.fixture(scope="module")
def cluster(text_model):
    with local_cluster(text_model) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def reference(text_model):
    return Reference(text_model)


def post(cluster, path, **body):
    return httpx.post(cluster.url + path, json=body, timeout=60)


def complete(cluster, **body):
    response = post(
        cluster, TEXT, **{"prompt": PROMPT, "temperature": 0, "return_token_ids": True} | body
    )
    assert response.is_success, response.text
    return response.json()["choices"][0]


def test_special_tokens_and_stop_strings_can_stay_in_the_text(cluster):
    forced = {"allowed_token_ids": [tiny.SPECIAL.index("<global-img>")], "max_tokens": 2}
    assert complete(cluster, **forced)["text"] == ""
    for spaces in (True, False):
        shown = complete(
            cluster, skip_special_tokens=False, spaces_between_special_tokens=spaces, **forced
        )
        assert shown["text"] == "<global-img>" * 2
    ended = {"allowed_token_ids": [2], "skip_special_tokens": False}
    assert complete(cluster, **ended)["text"] == ""
    assert complete(cluster, include_stop_str_in_output=True, **ended)["text"] == tiny.SPECIAL[2]
    stopped = {"guided_choice": ["one two three"], "stop": "wo t"}
    assert complete(cluster, **stopped)["text"] == "one t"
    assert complete(cluster, include_stop_str_in_output=True, **stopped)["text"] == "one two t"


def test_bad_words_and_allowed_tokens_agree_with_transformers(cluster, reference):
    encode, inputs = reference.tokenizer.encode, {"input_ids": torch.tensor([PROMPT])}
    allowed = [*encode("a"), *encode("b"), *encode("c")]
    limits = {"prefix_allowed_tokens_fn": lambda *_: allowed}
    _, free, _ = reference.greedy_from(inputs, 16, **limits)
    assert complete(cluster, allowed_token_ids=allowed)["token_ids"] == free
    word = reference.tokenizer.decode(free[2:4])
    _, expected, _ = reference.greedy_from(inputs, 16, bad_words_ids=[encode(word)], **limits)
    assert (
        complete(cluster, allowed_token_ids=allowed, bad_words=[word])["token_ids"]
        == expected
        != free
    )


@pytest.mark.parametrize("ending", ["A red", "A red "])
@pytest.mark.parametrize("continues", [True, False])
def test_the_last_turn_is_rendered_as_in_transformers(cluster, reference, ending, continues):
    messages = [*GO, {"role": "assistant", "content": ending}]
    options = {"add_generation_prompt": False, "continue_final_message": continues}
    expected = reference.tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert post(cluster, "/tokenize", messages=messages, **options).json()["tokens"] == expected


def test_a_prompt_is_cut_to_its_last_tokens(cluster):
    assert complete(cluster, truncate_prompt_tokens=5)["prompt_token_ids"] == PROMPT[-5:]
    long = complete(cluster, prompt="rocket " * 99_999, truncate_prompt_tokens=-1, max_tokens=8)
    assert len(long["prompt_token_ids"]) == 2048 - 8


def test_an_overlong_prompt_has_openais_wording(cluster):
    for prompt in ("a " * 3000, "a " * 300_000):
        error = post(cluster, TEXT, prompt=prompt).json()["error"]
        assert "This model's maximum context length is 2048 tokens" in error["message"]


def test_a_prompt_that_its_client_has_templated_is_read_as_the_chat_is(cluster, reference):
    text = reference.tokenizer.apply_chat_template(GO, tokenize=False, add_generation_prompt=True)
    response = post(cluster, TEXT, prompt=text, return_token_ids=True)
    as_chat = post(cluster, "/tokenize", messages=GO).json()["tokens"]
    assert response.json()["choices"][0]["prompt_token_ids"] == as_chat
    assert "triptych-warning" not in response.headers


def test_special_tokens_are_text_in_messages_and_in_a_prompt_that_asks_so(cluster):
    assert post(cluster, "/tokenize", prompt="<image>").json()["tokens"] == [5]
    for body in (
        {"prompt": "<image>", "parse_special_tokens": False},
        {"messages": [{"role": "user", "content": "<image>"}], "parse_special_tokens": True},
    ):
        assert 5 not in post(cluster, "/tokenize", **body).json()["tokens"]


@pytest.mark.parametrize("seed", [None, 7])
def test_every_answer_of_a_request_draws_on_its_own(cluster, seed):
    options = {"n": 2, "seed": seed, "temperature": 2, "ignore_eos": True, "return_token_ids": True}
    both = post(cluster, TEXT, prompt=["Once", "Once"], prompt_logprobs=0, **options).json()
    answers = [tuple(choice["token_ids"]) for choice in both["choices"]]
    assert len(set(answers)) == 4
    assert all(choice["prompt_logprobs"] for choice in both["choices"])
    if seed:
        alone = post(cluster, TEXT, prompt="Once", **options).json()["choices"]
        assert [tuple(choice["token_ids"]) for choice in alone] == answers[:2]


def test_the_python_client_has_the_same_options(cluster):
    with Client(cluster.address) as client:
        options = {"allowed_token_ids": [4], "skip_special_tokens": False, "return_prompt": True}
        reply = client.generate(
            "Go", max_tokens=1, request_id="job-7", truncate_prompt_tokens=3, **options
        )
    assert (reply.request_id, reply.choices[0].text) == ("job-7", "<global-img>")
    assert len(reply.choices[0].prompt.token_ids) == 3


OWN_FIELDS = {"id": "m1", "cache_control": {"type": "ephemeral"}}
ACCEPTED = [
    (CHAT, {"messages": [GO[0] | OWN_FIELDS]}),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Go"} | OWN_FIELDS]}]},
    ),
    (CHAT, {"reasoning_effort": "none", "store": True, "stop": "", "n": None, "best_of": 1}),
    (CHAT, {"tool_choice": "none", "user": "me", "add_special_tokens": False, "request_id": "a/b"}),
    (CHAT, {"functions": [], "function_call": "auto", "logit_processors": [], "vllm_xargs": {}}),
    (CHAT, {"messages": [GO[0] | {"function_call": {}}], "modalities": []}),
    (TEXT, {"prompt": [[50, 51], [52]], "echo": True, "stop": ["", "x"]}),
    ("/v1/responses", {"input": "Go", "max_output_tokens": 1, "store": True, "include": []}),
    ("/v1/messages", {"messages": GO, "system": "Be brief.", "max_tokens": 1}),
]
REFUSED = [
    ({"logit_processors": ["a"]}, "logit_processors"),
    ({"functions": [{"name": "a"}]}, "functions"),
    ({"web_search_options": {}}, "web_search_options"),
    ({"echo": True}, "echo"),
    ({"vllm_xargs": {"other": 1}}, "vllm_xargs.other"),
    ({"messages": [GO[0] | {"function_call": {"name": "a"}}]}, "messages[0].function_call"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
]


@pytest.fixture(scope="module")
def openapi(cluster):
    return httpx.get(f"{cluster.url}/openapi.json").json()


def is_described(openapi, path, body):
    schema = openapi["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": openapi["components"]}).is_valid(
        body
    )


@pytest.mark.parametrize(("path", "fields"), ACCEPTED)
def test_what_asks_for_nothing_is_accepted_and_described(cluster, openapi, path, fields):
    body = {"messages": GO, "max_tokens": 1} | fields if path == CHAT else fields
    assert post(cluster, path, **body).status_code == 200
    assert is_described(openapi, path, body)


@pytest.mark.parametrize(("fields", "param"), REFUSED)
def test_any_other_option_is_refused_by_name_and_not_described(cluster, openapi, fields, param):
    body = {"messages": GO, "max_tokens": 1} | fields
    assert post(cluster, CHAT, **body).json()["error"]["param"] == param
    assert not is_described(openapi, CHAT, body)


@pytest.mark.parametrize(
    "fields",
    [
        {"request_id": "a\nINFO forged"},
        {"reasoning_effort": "extreme"},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"allowed_token_ids": [9999]},
        {"truncate_prompt_tokens": -2},
        {"prompt_logprobs": 21},
        {"max_tokens": 0},
    ],
)
def test_a_bad_value_names_its_option(cluster, fields):
    assert post(cluster, CHAT, messages=GO, **fields).json()["error"]["param"] == next(iter(fields))


def test_every_described_route_exists(cluster, openapi):
    for path, methods in openapi["paths"].items():
        response = httpx.request(next(iter(methods)), cluster.url + path.replace("{name}", "tiny"))
        assert response.status_code in (200, 400), path
    assert httpx.get(f"{cluster.url}/version").json()["version"] == openapi["info"]["version"]


def test_serve_takes_vllms_flags(text_model, tmp_path):
    template = "{{ messages[0].content }}{{ reasoning_effort }}{{ enable_thinking }}"
    (file := tmp_path / "chat.jinja").write_text(template, "utf-8-sig")
    flags = (
        "--max-model-len",
        99,
        "--max-num-seqs",
        3,
        "--tensor-parallel-size",
        1,
        "--dtype",
        "float",
    )
    with served(text_model, "--no-ray", "--chat-template", file, "--api-key", "key", *flags) as own:
        assert httpx.get(f"{own.url}/v1/models").status_code == 401
        with httpx.Client(base_url=own.url, headers={"authorization": "Bearer key"}) as http:
            reply = http.post("/tokenize", json={"messages": GO, "reasoning_effort": "low"}).json()
            text = http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]
    assert (reply["max_model_len"], text) == (99, "GolowTrue")


def test_a_hub_name_may_have_a_revision():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert Checkpoint.open(f"{name}@main").folder == Checkpoint.open(name).folder
    with pytest.raises(SetupError):
        Checkpoint.open(f"{name}@no-such-branch")
