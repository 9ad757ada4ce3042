import grpc
import httpx
import openai
import pytest

from support.cluster import local_cluster, question
from support.processes import triptych
from triptych.protos.v1 import admin_pb2
from triptych.services.keys import Keys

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


def test_an_api_key_alone_closes_administration():
    assert "administration is off" in Keys(("user",), ()).objection("Bearer user", admin=True)
