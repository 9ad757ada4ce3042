import itertools
import json
import ssl

import grpc
import httpx
import openai
import pytest

from support.certificates import make_certificate
from support.cluster import eventually, local_cluster, question, tokens_of
from support.processes import background, free_ports, served, triptych
from support.tiny import picture
from triptych.protos.v1 import admin_pb2
from triptych.runners.interface.errors import SetupError
from triptych.services.cli.connection import grpc_address
from triptych.services.config.settings import ClusterSettings
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.tenants.registry import TenantRegistry

BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def locked(text_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPTYCH_API_KEY", "user, next\n")
        patch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
        with local_cluster(text_model) as cluster:
            yield cluster


def grpc_admits(method, request, key):
    try:
        reply = method(request, metadata=[("authorization", f"Bearer {key}")] if key else [])
        return bool(next(reply) if isinstance(reply, grpc.Call) else reply)
    except grpc.RpcError as error:
        return error.code() is not grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("key", [None, "use", "user", "next", "boss"])
def test_each_key_opens_only_its_own_routes(locked, key):
    user, admin = key in ("user", "next"), key == "boss"
    with httpx.Client(
        base_url=locked.url, headers={"authorization": f"bearer {key}"} if key else {}
    ) as http:
        assert http.post("/v1/chat/completions", json=BODY).status_code == (200 if user else 401)
        assert http.get("/v1/models").is_success == user
        assert http.get("/admin/status").is_success == admin
        assert all(http.get(path).is_success for path in ("/", "/health/ready", "/metrics"))
    assert grpc_admits(locked.generate, question("Hi"), key) == user
    assert grpc_admits(locked.stream, question("Hi"), key) == user
    assert grpc_admits(locked.admin.Status, admin_pb2.StatusRequest(), key) == admin
    assert grpc_admits(locked.admin.Scale, admin_pb2.ScaleRequest(), key) == admin


def test_real_clients_send_their_keys(locked):
    with pytest.raises(openai.AuthenticationError, match="TRIPTYCH_API_KEY"):
        openai.OpenAI(base_url=f"{locked.url}/v1", api_key="wrong").models.list()
    assert triptych("ask", "Hi", "--max-tokens", 1, "--address", locked.address).returncode == 0
    assert "ready" in triptych("status", "--address", locked.address).stdout


def test_an_api_key_alone_closes_administration(monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.delenv("TRIPTYCH_ADMIN_KEY", raising=False)
    with pytest.raises(RequestError, match="administration is off"):
        TenantRegistry(ClusterSettings()).authorize("Bearer user", as_admin=True)


def test_tls_on_both_protocols(text_model, tmp_path, monkeypatch):
    cert, key = make_certificate(tmp_path, "IP:127.0.0.1")
    file, (grpc_port, http_port) = tmp_path / "config.yaml", free_ports(2)
    fields = {
        "version": 1,
        "model": str(text_model),
        "grpc_port": grpc_port,
        "http_port": http_port,
    }
    file.write_text(json.dumps(fields | {"tls": {"cert": cert, "key": cert}}))
    assert "not a PEM certificate and its" in triptych("serve", "--no-ray", "--config", file).stderr

    file.write_text(json.dumps(fields | {"tls": {"cert": cert, "key": key}}))
    with background("serve", "--no-ray", "--config", file) as process:
        eventually(lambda: f"grpcs://127.0.0.1:{grpc_port}" in process.output(), 120)
        trust = ssl.create_default_context(cafile=cert)
        assert httpx.get(f"https://127.0.0.1:{http_port}/health/ready", verify=trust).is_success
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{http_port}/health/ready")
        address = f"grpcs://127.0.0.1:{grpc_port}"
        url = f"https://127.0.0.1:{http_port}/v1"
        assert "not trusted" in triptych("status", "--address", address).stderr
        with pytest.raises(SetupError, match="not trusted"):
            grpc_address(url)
        monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", cert)
        assert grpc_address(url) == address
        assert triptych("ask", "Hi", "--max-tokens", 1, "--address", address).returncode == 0


def test_services_answer_only_to_the_cluster_token(vision_model, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_CLUSTER_TOKEN", "ours,next")
    with local_cluster(vision_model, "e-p-d") as cluster:
        response = cluster.generate(
            question(picture(1)), metadata=[("authorization", "Bearer user")]
        )
        assert (len(response.stages), cluster.metric("direct_units_total")) == (6, 0)
        methods = ["Replica/Describe", "Store/Has", "Encoder/Encode", "Lm/Generate", "Kv/Pull"]
        pools = ["decode", "store", "encoder", "prefill", "prefill"]
        for pool, method, token in zip(pools, methods, ["", "our", "ours2", "", "x"], strict=True):
            with grpc.insecure_channel(cluster.replica(pool).status().address) as channel:
                call = channel.unary_unary(f"/triptych.internal.v1.{method}")
                with pytest.raises(grpc.RpcError, match="cluster token"):
                    call(b"", metadata=[("triptych-cluster-token", token)])
        with grpc.insecure_channel(cluster.replica("store").status().address) as channel:
            describe = channel.unary_unary("/triptych.internal.v1.Replica/Describe")
            assert describe(b"", metadata=[("triptych-cluster-token", "next")])


def test_tenants_and_salts_share_no_cached_work(vision_model, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "one,two")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    with local_cluster(vision_model) as cluster:
        callers = [("one", ""), ("one", ""), ("two", ""), ("one", "salt"), ("one", "salt")]
        responses = [
            cluster.generate(
                question("A long shared opening. " * 3, picture(1), cache_salt=salt),
                metadata=[("authorization", f"Bearer {key}")],
            )
            for key, salt in callers
        ]
    assert [r.usage.encoded_units for r in responses] == [7, 0, 7, 7, 0]
    assert [r.usage.cached_tokens > 0 for r in responses] == [False, True, False, False, True]
    assert len({tuple(tokens_of(response)) for response in responses}) == 1


def test_stored_embeddings_are_found_as_keys_come_and_go(vision_model, monkeypatch, tmp_path):
    def found(keys, **settings):
        """The keys for which the store has the picture already."""
        monkeypatch.setenv("TRIPTYCH_API_KEY", keys)
        monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
        with local_cluster(vision_model, ec=f"file://{tmp_path}/store", **settings) as cluster:
            request = question(picture(1), low=True, max_tokens=1)
            return [
                key
                for key in keys.split(",")
                if not cluster.generate(
                    request, metadata=[("authorization", f"Bearer {key or 'any'}")]
                ).usage.encoded_units
            ]

    assert found("") == []
    assert found("a") == ["a"]
    assert found("a,b", cache_per_key=False) == ["a", "b"]
    assert found("a,b") == []
    assert found("c,b") == ["b"]
    assert found("c", cache_per_key=True) == ["c"]


def test_no_prompt_media_or_key_reaches_the_log(vision_model, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "SECRET-key")
    image = {"type": "image_url", "image_url": {"url": "data:;base64,SECRET00"}}
    url = {"type": "image_url", "image_url": {"url": "http://SECRET:SECRET@127.0.0.1:9/SECRET"}}
    bodies = [{"messages": [{"role": "user", "content": c}]} for c in ("SECRET", [image], [url])]
    bodies += [{"SECRET": 1}, BODY | {"model": "SECRET"}, BODY | {"cache_salt": "SECRET"}]
    with served(vision_model, "--no-ray") as cluster:
        for body, key in itertools.product(bodies, ("SECRET-key", "SECRET-wrong")):
            headers = {"authorization": f"Bearer {key}"}
            httpx.post(
                f"{cluster.url}/v1/chat/completions?SECRET",
                json=body | {"max_tokens": 2},
                headers=headers,
            )
        printed = cluster.process.output() + httpx.get(f"{cluster.url}/metrics").text
    assert printed.count("Request ended.") == len(bodies)
    assert "SECRET" not in printed
