"""Command lines that were written for `vllm serve`. tests/vllm compares them with vLLM's parser."""

import base64
import io
import os
from functools import reduce
from unittest import mock

import httpx
import pytest
from typer.testing import CliRunner

from support import tiny
from support.cluster import local_cluster
from support.command_lines import config_of, serve_command, serve_context, settings_of
from triptych.runners.interface.errors import SetupError
from triptych.services.cli.main import app
from triptych.services.cli.vllm_flags import FLAGS, all_flags
from triptych.services.config.spelling import spell
from triptych.services.config.topology import Device, Pool, Role
from triptych.services.config.validation import parse_config
from triptych.services.replica.devices import open_kernels, vllm_memory


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ), mock.patch("triptych.services.cli.flags.configure_logging"):
        yield


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max-model-len 8k", {"context_length": 8000}),
        ("--max_model_len=8K", {"context_length": 8192}),
        ("--max-model-len 25.6k", {"context_length": 25_600}),
        ("--max-model-len -1", {"context_length": None}),
        ("--served-model-name a org/b --port 9", {"names": ["a", "org/b"], "http_port": 9}),
        ("--enable-prefix-caching", {"prefix_cache": True}),
        ("--no_enable_prefix_caching", {"prefix_cache": False}),
        ("--gpu-memory-util .85", {"gpu_memory_utilization": 0.85}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_mb": 2048}),
        ("--max-num-batched-tokens 4K", {"prefill_tokens": 4096}),
        (
            """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "video": 0}'""",
            {"limits.images": 2, "limits.videos": 0, "limits.sounds": None},
        ),
        (
            "--limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image=200",
            {"limits.images": 200, "limits.videos": 0, "limits.media": 200},
        ),
        ("--limit-mm-per-prompt image=5,audio=1", {"limits.images": 5, "limits.sounds": 1}),
        ("--language-model-only", {"limits.images": 0, "limits.sounds": 0}),
        (
            "--mm-processor-kwargs.max_pixels 9 --media-io-kwargs.video.num_frames -1",
            {"media.max_pixels": 9, "media.num_frames": None},
        ),
        (
            """--lora-modules v1.2=org/a '{"name": "b", "path": "org/b"}' --enable-lora""",
            {"adapters": {"v1.2": "org/a", "b": "org/b"}},
        ),
        (
            "--allowed-media-domains a.example b.example",
            {"allow_media_hosts": ("a.example", "b.example"), "allow_public_media": False},
        ),
        ("--ssl-certfile c.pem --ssl-keyfile k.pem", {"tls.cert": "c.pem", "tls.key": "k.pem"}),
        (
            """--engine vllm --engine-args '{"seed": 1}' --enforce-eager -O3 -q fp8 -cc.mode 0
            --no-async-scheduling --cudagraph-capture-sizes 1 2""",
            {
                "engine_args": {
                    "seed": 1,
                    "enforce_eager": True,
                    "optimization_level": 3,
                    "quantization": "fp8",
                    "compilation_config": {"mode": 0},
                    "async_scheduling": False,
                    "cudagraph_capture_sizes": [1, 2],
                }
            },
        ),
    ],
)
def test_a_flag_sets_the_keys_that_mean_the_same(line, expected):
    settings = settings_of(f"org/model {line}")
    assert {path: reduce(getattr, path.split("."), settings) for path in expected} == expected


def test_flags_that_ask_for_nothing_are_named_and_change_nothing(capsys):
    flags = "--trust-remote-code org/model -pp 1 --kv-cache-dtype auto --no-enable-sleep-mode"
    assert config_of(f"{flags} --tool-call-parser hermes") == config_of("org/model")
    assert capsys.readouterr().err == (
        "Not needed here: --trust-remote-code --pipeline-parallel-size --kv-cache-dtype "
        "--no-enable-sleep-mode --tool-call-parser\n"
    )


def test_each_flag_that_cannot_be_honoured_has_its_line():
    with pytest.raises(SetupError) as raised:
        config_of("org/model -pp 2 --kv-cache-dtype fp8 --enforce-eager --ssl-cert-reqs 2")
    assert str(raised.value).split("\nerror: ") == [
        "--pipeline-parallel-size: use --tensor-parallel-size",
        "--kv-cache-dtype: only vLLM's engine has it; drop it, or add --engine vllm",
        "--ssl-cert-reqs: put a reverse proxy in front for this",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--no-trust-request-mm-kwargs", "bound them with `limits`"),
        ("--load-format dummy", "--load-format: a model is read"),
        ("--enable-prefix-caching --no-prefix-cache", "two flags give prefix_cache"),
        ("--enable-prefix-caching --no-enable-prefix-caching", "is given twice"),
        ("--language-model-only --limit-mm-per-prompt.image 1", "another flag gives limits.images"),
        ("--limit-mm-per-prompt [1]", "takes a JSON object"),
        ("--limit-mm-per-prompt.smell 1", "takes image, video and audio, not 'smell'"),
        ("--limit-mm-per-prompt 1 --limit-mm-per-prompt.image 1", "does not fit"),
        ("--gpu-memory-utilization most", "takes a number, not 'most'"),
        ("--gpu-memory-utilization 90", "less than or equal to 1, not 90"),
        ("--gpu-memory-utilization --port 9", "needs a value"),
        ("--enforce-eager=false", "takes no value"),
        ("--override-generation-config.max_new_tokens 9", "sampling.max_new_tokens: unknown key"),
        ("--ssl-keyfile k.pem", "tls.cert: this key is required"),
        ("--model org/other", "beside another model"),
        ("--api-key secret org/second", "name the models first"),
    ],
)
def test_a_mistake_is_named(line, cause):
    with pytest.raises(SetupError, match=cause):
        config_of(f"org/model {line}")


def test_an_unknown_flag_is_still_refused():
    result = CliRunner().invoke(app, "serve ./none --treads 2", env={"COLUMNS": "200"})
    assert result.exit_code == 2 and "--threads" in result.output


@pytest.mark.parametrize(
    ("line", "models", "keys"),
    [
        ("org/a --api-key one two", ["org/a"], "one,two"),
        ("--api-key one two --model org/a", ["org/a"], "one,two"),
        ("--api-key one org/a org/b", ["org/a", "org/b"], "one"),
        ("org/a org/b --api-key -one --api-key two", ["org/a", "org/b"], "-one,two"),
    ],
)
def test_models_and_keys_are_told_apart(line, models, keys):
    assert [model.model for model in config_of(line).models] == models
    assert os.environ["TRIPTYCH_API_KEY"] == keys


def test_the_hubs_flags_set_its_variables(capsys):
    config_of("org/model --hf-token hf_secret --download-dir /models")
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == ("hf_secret", "/models")
    assert capsys.readouterr().err == ""


def test_a_flag_changes_one_entry_of_a_files_section(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text("version: 1\nmodel: org/model\nlimits: {requests: 3, images: 9}")
    limits = settings_of(f"--config {file} --limit-mm-per-prompt.image 1").limits
    assert (limits.requests, limits.images) == (3, 1)


def test_vllms_own_config_file_is_read_under_the_command_line(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text(
        "model: org/model\nport: 9\ntensor_parallel_size: 4\nenable-prefix-caching: false\n"
        "served-model-name: [a, b]\nlimit-mm-per-prompt: {image: 3}"
    )
    settings = settings_of(f"--config {file} --port 10")
    assert (settings.model, settings.names, settings.http_port) == ("org/model", ["a", "b"], 10)
    assert (settings.prefix_cache, settings.limits.images) == (False, 3)
    assert serve_context(f"--config {file} -tp 2").params["tensor_parallel"] == 2

    file.write_text("model: org/model\nhttp_port: 9")
    with pytest.raises(SetupError, match="needs the line `version: 1`"):
        config_of(f"--config {file}")


def test_no_flag_is_listed_twice():
    own = [name.lstrip("-") for option in serve_command().params for name in option.opts]
    assert len(list(all_flags())) == len(FLAGS) and FLAGS.keys().isdisjoint(own)


def test_both_engines_get_their_part_of_the_gpus_memory():
    settings = settings_of("org/model --gpu-memory-utilization 0.5")
    pool = Pool(role=Role.LM, device=Device.GPU, resources={"GPU": 0.8})
    assert vllm_memory(settings, pool) == {"gpu_memory_utilization": 0.4}
    with mock.patch("triptych.runners.backends.cuda.device.open_gpu") as open_gpu:
        open_gpu.side_effect = SetupError("there is no GPU")
        with pytest.raises(SetupError):
            open_kernels(settings, pool)
    open_gpu.assert_called_once_with(0, 0.4)


def test_a_server_keeps_to_the_limits_and_defaults_of_its_flags(vision_model):
    template = tiny.VISION_TEMPLATE + "{{ mood }}{{ enable_thinking }}"
    config = config_of(
        f"""{vision_model} --limit-mm-per-prompt.image 1 --generation-config vllm
        --override-generation-config '{{"temperature": 0}}'
        --default-chat-template-kwargs '{{"mood": "calm", "enable_thinking": false}}'"""
    )
    written = spell(config)
    assert parse_config(written) == config
    keys = {key: written[key] for key in ("limits", "sampling", "chat_template_kwargs")}
    with (
        local_cluster(vision_model, "epd", chat_template=template, **keys) as cluster,
        httpx.Client(base_url=cluster.url, timeout=60) as http,
    ):

        def post(path, *content, **fields):
            body = {"messages": [{"role": "user", "content": content}], **fields}
            return http.post(path, json=body).json()

        def prompt(**fields):
            tokens = post("/tokenize", text, **fields)["tokens"]
            return http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

        def answer(*content, **fields):
            reply = post("/v1/chat/completions", *content, max_tokens=12, **fields)
            return reply["error"]["message"] if "error" in reply else reply["choices"]

        text = {"type": "text", "text": "Hi"}
        assert prompt().endswith("calmFalse")
        assert prompt(chat_template_kwargs={"mood": "glad"}).endswith("gladFalse")
        assert prompt(reasoning_effort="high").endswith("calmTrue")
        assert answer(text) == answer(text, temperature=0) != answer(text, temperature=2, seed=1)

        file = io.BytesIO()
        tiny.picture(0).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        picture = {"type": "image_url", "image_url": url}
        [encoded] = http.post("/encode", json={"content": [picture]}).json()["media"]
        handle = {"type": "image_url", "image_url": encoded["handle"]}
        assert answer(picture) == answer(handle)
        refusal = "messages: 2 images are more than 1 (limits.images)"
        assert answer(picture, picture) == answer(picture, handle) == refusal
