"""Several models in one cluster on Ray, which come, change and go while the others serve."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import openai
import pytest

from support import tiny
from support.cluster import eventually, question, tokens_of
from support.load import answers, under_load
from support.processes import MINILM, SMOLVLM, WHISPER, served, triptych
from support.rays import ray_cluster
from support.recordings import recording, spoken
from triptych import Client, image
from triptych.services.bench.inputs import SAMPLE_PHOTO

pytestmark = pytest.mark.timeout(1800)


def pids(client, *prefixes):
    return {r.id: r.pid for r in client.status().replicas if r.pool.startswith(prefixes)}


@contextlib.contextmanager
def repeating(*calls):
    """Runs each call again and again, with no retry. Any failure is raised."""

    def repeat(call):
        while not done.wait(0.5):
            call()

    done = threading.Event()
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


@pytest.mark.slow
def test_serve_takes_a_vision_model_an_embedder_and_whisper():
    speech = recording(spoken("The children were playing in the garden until the sun went down."))
    with (
        served(SMOLVLM, MINILM, WHISPER, "--topology", "epd") as cluster,
        Client(cluster.address) as own,
    ):
        client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0)
        assert [model.id for model in client.models.list()] == [SMOLVLM, MINILM, WHISPER]
        prompt = [image(SAMPLE_PHOTO, "low"), "What is this?"]
        texts = ["A rocket lifts off.", "A spacecraft is launched.", "Bread needs flour."]
        with ThreadPoolExecutor() as threads:
            seen = threads.submit(own.generate, prompt, model=SMOLVLM, max_tokens=24, temperature=0)
            heard = threads.submit(
                client.audio.transcriptions.create, model=WHISPER, file=("a.wav", speech)
            )
            vectors = np.array(
                [e.embedding for e in client.embeddings.create(model=MINILM, input=texts).data]
            )
        assert any(
            word in seen.result().choices[0].text.lower() for word in ("rocket", "launch", "space")
        )
        assert "children" in heard.result().text.lower()
        assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
        assert [r.role for r in cluster.status().replicas].count("store") == 1


@pytest.mark.slow
def test_adding_upgrading_and_removing_a_real_model_restarts_no_other_replica(tmp_path):
    speech = recording(spoken("Hello there."))
    vision, embedder = {"model": SMOLVLM}, {"model": MINILM, "precision": "float32"}
    with ray_cluster(tmp_path) as ray, Client(ray.client.address) as client:

        def deploy(**models):
            result = ray.deploy("", served_model_name=None, kv_cache_mb=256, models=models)
            assert result.returncode == 0, result.stderr

        def chat():
            assert client.generate("Hi", model=SMOLVLM, max_tokens=2).usage.completion_tokens

        def embed():
            assert client.embed("Hi", model=MINILM).shape == (1, 384)

        deploy(vision=vision, embedder=embedder)
        others, embedders = (
            pids(ray.client, "gateway", "store", "vision"),
            pids(ray.client, "embedder"),
        )
        with repeating(chat, embed):
            deploy(vision=vision, embedder=embedder, speech=WHISPER)
            assert client.transcribe(speech).text
            assert pids(ray.client, "embedder") == embedders
            others |= pids(ray.client, "speech")
            deploy(vision=vision, embedder=embedder | {"precision": "int8"}, speech=WHISPER)
            assert client.model_info(model=MINILM).precision == "int8"
            assert pids(ray.client, "embedder").keys().isdisjoint(embedders)
        with repeating(chat):
            deploy(vision=vision, speech=WHISPER)
        assert pids(ray.client, "") == others
        assert list(client.model_info().models) == [SMOLVLM, WHISPER]


@pytest.mark.slow
def test_moving_the_top_levels_model_under_models_loses_no_request(tmp_path, vision_model):
    with ray_cluster(tmp_path) as ray:
        assert ray.deploy(vision_model, precision="float32").returncode == 0
        expected, gateway = answers(ray.client), pids(ray.client, "gateway")
        models = {"moved": {"model": str(vision_model), "served_model_name": "tiny"}}
        with under_load(ray.client) as results:
            result = ray.deploy("", precision="float32", served_model_name=None, models=models)
            assert result.returncode == 0, result.stderr
        assert all(tokens == expected[prompt] for prompt, tokens in results)
        assert pids(ray.client, "gateway") == gateway and not pids(ray.client, "lm", "encoder")


@pytest.mark.slow
def test_a_model_that_fails_to_load_or_to_upgrade_harms_nobody(tmp_path, vision_model, text_model):
    # Its weights' names are wrong, which only a replica finds out.
    broken = tiny.write_text_model(tmp_path / "broken", num_hidden_layers=1)
    shutil.copy(text_model / "config.json", broken)

    def text(folder):
        return {"text": {"model": str(folder), "served_model_name": "text"}}

    (request := question("Hi")).model = "text"
    with ray_cluster(tmp_path) as ray:

        def deploy(**fields):
            return ray.deploy(vision_model, precision="float32", **fields)

        assert deploy().returncode == 0
        expected, first = answers(ray.client), pids(ray.client, "")
        with under_load(ray.client) as results:
            failed = deploy(models=text(broken))
            assert failed.returncode == 1 and "text: the text.lm pool failed" in failed.stderr
            assert "Ready: tiny\n" in failed.stderr
            assert deploy(models=text(text_model)).returncode == 0
            answer = tokens_of(ray.client.generate(request))

            # A gateway that starts during a failed upgrade serves the version that works.
            assert deploy(models=text(broken)).returncode == 1
            assert triptych("scale", "gateway", 2, "--address", ray.client.address).returncode == 0
            for _ in range(12):  # A connection each, so that both gateways get some.
                options = [("grpc.use_local_subchannel_pool", 1)]
                with grpc.insecure_channel(ray.client.address, options) as channel:
                    stub = type(ray.client.inference)(channel)
                    assert tokens_of(stub.Generate(request, timeout=100)) == answer

            assert deploy().returncode == 0
            eventually(lambda: not pids(ray.client, "text"))
        assert first.items() <= pids(ray.client, "").items()
        assert all(tokens == expected[prompt] for prompt, tokens in results)
        with pytest.raises(grpc.RpcError, match="'text' is not served here"):
            ray.client.generate(request)
