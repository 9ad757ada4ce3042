"""A deployed cluster through a change of heads, and what Ray's own store holds of it."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import grpc
import psutil
import pytest

from support import tiny
from support.adapters import write_adapter
from support.cluster import eventually, question, tokens_of
from support.hub import folder_files, mock_hub, sharded_files, use_mock_hub
from support.processes import background, is_alive, triptych
from support.rays import ray_cluster, recorded_redis
from support.reference import assert_matches
from support.tiny import picture
from triptych.protos.v1 import admin_pb2
from triptych.protos.v1 import inference_pb2 as api

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

OLD, NEW = "1" * 40, "2" * 40
ON_NODE = "lm has a node downloading a/b: "
IN_REPLICA = "encoder is downloading a/b: "


def deploy(ray, model, **fields):
    result = ray.deploy(model, **fields)
    assert result.returncode == 0, result.stderr
    return result.stderr


def model_info(ray):
    return ray.client.inference.GetModelInfo(api.GetModelInfoRequest())


def stores(ray):
    return next(pool.target for pool in ray.client.status().pools if pool.name == "store")


@pytest.mark.promise
def test_a_second_ray_takes_over_pins_adapters_commit_and_precision(
    tmp_path, monkeypatch, vision_model, reference
):
    (tmp_path / "newer").mkdir()
    newer = tiny.write_vision_model(tmp_path / "newer", seed=1)
    tuned = write_adapter(reference, tmp_path / "adapter", ["v_proj"])
    request = question("What?", logprobs=True)
    request.model = "tuned"
    fields = {"state": str(tmp_path / "state"), "cluster_name": "demo", "precision": "auto"}
    fields["pools"] = {"lm": {"with_encoder": True}}
    commits = {OLD: folder_files(vision_model), NEW: folder_files(newer)}
    with mock_hub(commits, {"main": OLD}) as hub, contextlib.ExitStack() as stack:
        use_mock_hub(monkeypatch, hub, tmp_path / "first")
        monkeypatch.setenv("TRIPTYCH_KERNELS", "torch")  # There, `auto` is float32.
        old = stack.enter_context(ray_cluster(tmp_path))
        deploy(old, "a/b", **fields)
        assert triptych("scale", "store", 2, "--address", old.client.address).returncode == 0
        loading = admin_pb2.LoadAdapterRequest(name="tuned", source=str(tmp_path / "adapter"))
        old.client.admin.LoadAdapter(loading)
        before = model_info(old)

        hub.refs["main"] = NEW
        with monkeypatch.context() as patch:
            use_mock_hub(patch, hub, tmp_path / "second")
            patch.delenv("TRIPTYCH_KERNELS")
            patch.setenv("TRIPTYCH_TOWER_KERNELS", "onednn")  # There, `auto` is bfloat16.
            with ray_cluster(tmp_path) as new:
                deploy(new, "a/b", **fields)
                assert stores(new) == 2
                assert model_info(new).checkpoint_digest == before.checkpoint_digest
                assert model_info(new).precision == "float32"
                assert_matches(
                    new.client.generate(request), tuned.greedy([("user", ["What?"])], 12)
                )
                old.client.generate(request)
                new.client.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="tuned"))
                with pytest.raises(grpc.RpcError, match="is not served here"):
                    old.client.generate(request)
                new.client.admin.Scale(admin_pb2.ScaleRequest(pool="store", replicas=1))
                eventually(lambda: stores(old) == 1)
                assert (
                    "stay in `state`" in triptych("undeploy", "--ray-address", new.address).stderr
                )

        assert f"moves from commit {OLD} to {NEW}" in deploy(old, "a/b", **fields)
        assert model_info(old).checkpoint_digest != before.checkpoint_digest
        triptych("undeploy", "--ray-address", old.address)
    assert not any(path.is_file() for path in (tmp_path / "state").rglob("*"))


def test_the_nodes_that_compute_choose_the_precision_and_an_encoder_fetches_its_part(
    tmp_path, monkeypatch, vision_model, reference
):
    def weights_in(node):
        return len(list((tmp_path / node).rglob("*.safetensors")))

    def wait_until_progress_is_shown(seconds):
        line = IN_REPLICA if (tmp_path / "encoder" / "hub").exists() else ON_NODE
        eventually(lambda: line in deploying.output(), seconds)

    files = sharded_files(vision_model)
    pools = {pool: {"resources": {pool: 1}} for pool in ("encoder", "lm")}
    with mock_hub({OLD: files}, {"main": OLD}) as hub:
        use_mock_hub(monkeypatch, hub, tmp_path / "head")
        monkeypatch.setenv("TRIPTYCH_TOWER_KERNELS", "onednn")  # There, `auto` is bfloat16.
        with ray_cluster(tmp_path) as ray:
            for pool in pools:
                with monkeypatch.context() as patch:
                    use_mock_hub(patch, hub, tmp_path / pool)
                    patch.setenv("TRIPTYCH_KERNELS", "torch")  # There, `auto` is float32.
                    patch.delenv("TRIPTYCH_TOWER_KERNELS")
                    ray.add_node(resources={pool: 1})
            file = ray.write("a/b", pools=pools, precision="auto")
            with background("deploy", file, "--ray-address", ray.address) as deploying:
                hub.may_finish = SimpleNamespace(wait=wait_until_progress_is_shown)
                assert deploying.wait() == 0
                assert all(line in deploying.output() for line in (ON_NODE, IN_REPLICA))
            precision = model_info(ray).precision
            answer = ray.client.generate(question(picture(0), "What?", logprobs=True))
    shards = [name for name in files if name.endswith(".safetensors")]
    towers = [name for name in shards if "vision_model" in name or "connector" in name]
    found = (precision, *map(weights_in, ("head", "encoder", "lm")))
    assert found == ("float32", 0, len(towers), len(shards))
    assert_matches(answer, reference.greedy([("user", [picture(0), "What?"])], 12))


JOIN = """
import sys
from triptych.services.cluster.ray.launcher import connect
connect(sys.argv[1], "another")
"""
PRINT_TOKEN = """
from triptych.services.cluster.ray.head_secret import cluster_token
print(cluster_token())
"""


@pytest.mark.promise
def test_no_key_is_ever_written_to_rays_redis_and_a_restarted_supervisor_has_them(
    tmp_path, monkeypatch, text_model
):
    def ask(key):
        with contextlib.suppress(grpc.RpcError):
            metadata = [("authorization", f"Bearer {key}")]
            return tokens_of(ray.client.generate(question("Hi"), metadata=metadata))

    keys = {
        name: f"secret-{name}" for name in ("TRIPTYCH_API_KEY", "TRIPTYCH_ADMIN_KEY", "HF_TOKEN")
    }
    for name, key in keys.items():
        monkeypatch.setenv(name, key)
    user = ("--user", "cache", "on", ">secret-in-url", "~*", "+@all")
    with recorded_redis(monkeypatch, tmp_path, *user) as (address, written):
        with ray_cluster(tmp_path) as ray:
            ec = f"valkey://cache:secret-in-url@{address}/1"
            deploy(ray, text_model, ec=ec)
            expected = ask(keys["TRIPTYCH_API_KEY"])
            assert expected
            family = filter(is_alive, psutil.Process(ray.head.pid).children(recursive=True))
            for process in [p for p in family if "Actor" in " ".join(p.cmdline()[:1])]:
                process.kill()
            eventually(lambda: ask(keys["TRIPTYCH_API_KEY"]) == expected, 300)
            assert not ask("another")
            joining = [sys.executable, "-c", JOIN, ray.address, "--api-key", "secret-in-flag"]
            subprocess.run(joining, check=True)
            secrets = [*keys.values(), "secret-in-url", "secret-in-flag"]
            assert [secret for secret in secrets if secret.encode() in written()] == []
            token = ray.python(PRINT_TOKEN).strip()
        assert token.encode() not in written()
        assert str(text_model).encode() in written()  # So the actors' arguments are in there.
