"""`triptych serve` on a local Ray, driven as a user would."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from support.adapters import write_adapter
from support.cluster import chat, eventually, question, tokens_of
from support.guides import blocks, run_guide
from support.processes import (
    SMOLVLM,
    background,
    free_ports,
    is_alive,
    port_flags,
    served,
    triptych,
)
from support.reference import assert_matches
from support.tiny import picture
from triptych.protos.v1 import admin_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.cluster.ray import fork_server
from triptych.services.cluster.ray.local import end_processes, private_environment


@pytest.fixture(scope="module")
def on_ray(vision_model):
    with served(vision_model, "--topology", "e-p-d", "--served-model-name", SMOLVLM) as cluster:
        cluster.first_status = cluster.status()
        yield cluster


def pids(cluster):
    return {r.role: r.pid for r in cluster.status().replicas if r.state == "ready"}


def test_the_status_is_true_as_soon_as_serve_says_ready(on_ray):
    status = on_ray.first_status
    assert {(pool.ready, pool.target, pool.state) for pool in status.pools} == {(1, 1, "ready")}
    assert status.ready


def test_each_service_is_its_own_process(on_ray, reference):
    status = json.loads(triptych("status", "--json", "--address", on_ray.address).stdout)
    replicas = {replica["role"]: replica for replica in status["replicas"]}
    assert {role: r["parts"] for role, r in replicas.items()} == {
        "gateway": [],
        "store": [],
        "encoder": ["encoder"],
        "prefill": ["lm"],
        "decode": ["lm"],
    }
    assert len({r["pid"] for r in replicas.values() if r["state"] == "ready"}) == 5
    turns = [("user", [picture(1), "What?"])]
    response = on_ray.generate(chat(turns, logprobs=True))
    assert_matches(response, reference.greedy(turns, 12))
    ran = {stage.name: stage.replica for stage in response.stages}
    assert [ran[name] for name in ("encode", "prefill", "decode")] == [
        replicas[role]["id"] for role in ("encoder", "prefill", "decode")
    ]
    on_ray.assert_idle()


def test_replicas_are_forked_and_ray_runs_no_dashboard_or_autoscaler(on_ray):
    [parent] = {psutil.Process(pid).parent() for pid in pids(on_ray).values()}
    assert fork_server.__name__ in parent.cmdline()
    children = psutil.Process(on_ray.process.pid).children(recursive=True)
    scripts = {Path(word).name for child in filter(is_alive, children) for word in child.cmdline()}
    assert "log_monitor.py" in scripts
    assert scripts.isdisjoint({"dashboard.py", "monitor.py", "ray::DashboardAgent"})


@pytest.mark.parametrize("tool", ["grpcurl", "openai"])
def test_the_readmes_examples(on_ray, tool, tmp_path):
    if tool == "grpcurl" and not shutil.which(tool):
        pytest.skip("grpcurl is not installed")
    before = on_ray.metric('requests_total{outcome="ok"}')
    printed = run_guide("README.md", tmp_path, cluster=on_ray, only=tool)
    assert printed.strip()
    assert tool != "grpcurl" or "FINISH_REASON_" in printed
    eventually(lambda: on_ray.metric('requests_total{outcome="ok"}') == before + 1)


def test_the_manuals_examples(on_ray, reference, tmp_path):
    write_adapter(reference, tmp_path / "adapter", ["v_proj"])
    picture(9).save(tmp_path / "photo.jpg")
    [row] = [block.code for block in blocks("docs/reference/batch.md") if block.language == "json"]
    (tmp_path / "requests.jsonl").write_text(row)

    def printed_by(page):
        return run_guide(f"docs/reference/{page}.md", tmp_path, cluster=on_ray)

    assert "mood=" in printed_by("chat")
    assert printed_by("client").strip()
    assert json.loads(printed_by("batch"))["response"]["status_code"] == 200


def test_other_users_cannot_read_the_local_rays_logs(on_ray):
    children = psutil.Process(on_ray.process.pid).children()
    words = [word for child in children for word in child.cmdline()]
    folder = next(word.partition("=")[2] for word in words if word.startswith("--session_dir="))
    assert any(parent.stat().st_mode & 0o077 == 0 for parent in Path(folder).parents)


def test_an_adapter_reaches_a_gateway_and_a_replica_that_start_later(on_ray, reference, tmp_path):
    turns = [("user", [picture(8), "What?"])]
    expected = write_adapter(reference, tmp_path, ["v_proj"]).greedy(turns, 12)
    on_ray.admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="late", source=str(tmp_path)))
    shutil.rmtree(tmp_path)
    request, before = chat(turns, logprobs=True), pids(on_ray)
    request.model = "late"
    assert_matches(on_ray.generate(request), expected)
    for role in ("gateway", "decode"):
        os.kill(before[role], signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(before["gateway"]))
    with contextlib.suppress(grpc.RpcError):  # This call may yet take the dead one's connection.
        on_ray.status()
    on_ray.inference.GetModelInfo(api.GetModelInfoRequest(), wait_for_ready=True, timeout=200)
    assert_matches(on_ray.generate(request), expected)


def test_a_stream_outlives_its_decode_process(on_ray):
    request = question(picture(2), temperature=1, seed=1, max_tokens=1500)
    expected, victim = tokens_of(on_ray.generate(request)), pids(on_ray)["decode"]
    tokens = []
    for piece in on_ray.stream(request):
        tokens += tokens_of(piece)
        if len(tokens) > 5 and victim:
            victim = os.kill(victim, signal.SIGKILL)
    assert tokens == expected
    assert on_ray.metric("resumes_total") >= 1
    on_ray.assert_idle()


def test_ctrl_c_drains_and_leaves_no_process(on_ray):
    family = psutil.Process(on_ray.process.pid).children(recursive=True)
    assert set(pids(on_ray).values()) <= {process.pid for process in family}
    home = psutil.Process(family[0].pid).environ()["HOME"]
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 1500}
    body |= {"stream": True, "ignore_eos": True}
    with httpx.stream("POST", f"{on_ray.url}/v1/chat/completions", json=body, timeout=60) as reply:
        os.killpg(on_ray.process.pid, signal.SIGINT)
        assert b'"finish_reason":"length"' in reply.read()
    assert on_ray.process.wait(90) == 0
    assert not [process for process in family if is_alive(process)]
    assert not Path(home).exists()
    assert "Traceback" not in on_ray.process.output()


@pytest.mark.promise
def test_a_killed_command_leaves_no_replica_or_fork_server(text_model):
    with served(text_model) as cluster:
        family = psutil.Process(cluster.process.pid).children(recursive=True)
        home = Path(family[0].environ()["HOME"])
        # Ray's own agent would end only after a minute of trying to report to the dead head.
        [agent] = [member for member in family if "RuntimeEnvAgent" in member.cmdline()[0]]
        cluster.process.kill()
        eventually(lambda: not any(is_alive(member) for member in family if member != agent))
        end_processes({agent})
    assert home.name.startswith("triptych-")
    shutil.rmtree(home)  # A killed command cannot delete Ray's folder.


@pytest.mark.slow
def test_ctrl_c_while_ray_starts_leaves_no_process(text_model):
    def started():
        family = psutil.Process(process.pid).children(recursive=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            return family if any(member.name() == "raylet" for member in family) else None

    with background("serve", text_model, *port_flags()) as process:
        family = eventually(started, 200)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(90) == 130
        assert not any(map(is_alive, family))
        assert "Traceback" not in process.output()


@pytest.mark.slow
def test_an_existing_ray_is_used_and_left_running(text_model):
    [port] = free_ports(1)
    head = ("start", "--head", "--block", f"--port={port}", "--include-dashboard=false")
    ray = Path(sys.executable).with_name("ray")
    with private_environment(), background(*head, command=ray) as process:
        eventually(lambda: "Ray runtime started" in process.output(), 120)
        with served(text_model, "--ray-address", f"127.0.0.1:{port}") as cluster:
            assert len(tokens_of(cluster.generate(question("Hello")))) == 12
            replicas = [psutil.Process(pid) for pid in pids(cluster).values()]
            cluster.process.terminate()
            assert cluster.process.wait(90) == 0
        eventually(lambda: not any(map(is_alive, replicas)))
        assert process.poll() is None
