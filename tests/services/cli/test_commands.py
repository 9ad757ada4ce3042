import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from support import tiny
from support.cluster import Client, eventually, question, tokens_of
from support.processes import background, free_ports, served, triptych, wait_until_ready


def test_help_imports_neither_torch_nor_ray():
    code = "import sys, triptych.services.cli.main; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def assert_one_line(result, cause):
    [line] = result.stderr.splitlines()
    assert (result.returncode, line[:7]) == (1, "error: ")
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "not a name"], "neither a folder nor on the hub"),
        (["serve", "./missing"], "no model folder"),
        (["serve", "{t5}"], "cannot serve this t5"),
        (["serve", "{text}", "--encoders", "2"], "text-only"),
        (["serve", "{text}", "--ec", "ftp://x"], "'ftp' is unknown"),
        (["serve", "{text}", "--context-length", "9999"], "exceeds the model's 2048"),
        (["serve", "{text}", "--host", "0.0.0.0"], "set TRIPTYCH_API_KEY, or pass --allow-no-key"),
        (["serve"], "name a MODEL"),
        (["run", "encoder", "{text}"], "text-only"),
        (["run", "lm", "{vision}"], "needs --store"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, text_model, vision_model, arguments, cause):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    arguments = [a.format(t5=tmp_path, text=text_model, vision=vision_model) for a in arguments]
    grpc_port, http_port = free_ports(2)
    assert_one_line(triptych(*arguments, "--grpc-port", grpc_port, "--http-port", http_port), cause)


def test_a_port_in_use_and_an_absent_gateway_are_one_line(text_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = triptych("serve", text_model, "--grpc-port", port)
    assert_one_line(result, f"127.0.0.1:{port}: Address already in use")
    for command in (["status"], ["ask", "What?"], ["adapter", "list"]):
        assert_one_line(triptych(*command, "--address", f"127.0.0.1:{port}"), "no gateway answers")


def test_serve_without_ray_then_ask_and_status(vision_model, tmp_path):
    file = tmp_path / "picture.png"
    tiny.picture(0).save(file)
    with served(vision_model, "--no-ray", "--topology", "ep-d") as cluster:
        address = ("--address", cluster.address)
        asked = triptych("ask", "What?", "-i", file, "--max-tokens", 5, "--stages", *address)
        assert "7 of 7 units encoded" in asked.stdout
        assert_one_line(triptych("ask", "What?", "-i", __file__, *address), "not an image")
        listing = triptych("status", *address).stdout
        assert all(replica.id in listing for replica in cluster.status().replicas)
        assert_one_line(triptych("scale", "decode", 2, *address), "only a cluster on Ray")
        cluster.process.send_signal(signal.SIGTERM)
        assert cluster.process.wait(60) == 0
        assert "Traceback" not in cluster.process.output()


def test_run_makes_a_cluster_of_static_peers(vision_model, text_model, reference):
    roles = ("gateway", "store", "encoder", "prefill", "decode", "lm")
    *numbers, http_port = free_ports(len(roles) + 1)
    ports = dict(zip(roles, numbers, strict=True))
    peers = [f"--peer=127.0.0.1:{ports[role]}" for role in roles[2:]]
    arguments = dict.fromkeys(roles, (vision_model, f"--store=127.0.0.1:{ports['store']}"))
    arguments["gateway"] += (*peers, "--http-port", http_port)
    arguments |= {"store": (), "lm": (text_model,)}  # Another model, which must be left unused.
    with contextlib.ExitStack() as stack:
        gateway, *_ = [
            stack.enter_context(
                background(
                    "run", role, *arguments[role], "--grpc-port", ports[role], "--precision=float32"
                )
            )
            for role in roles
        ]
        wait_until_ready(gateway, http_port)
        client = Client(f"127.0.0.1:{ports['gateway']}", http_port)
        eventually(lambda: "incompatible" in [r.state for r in client.status().replicas])
        _, expected, _ = reference.greedy([("user", [tiny.picture(0)])], 5)
        assert tokens_of(client.generate(question(tiny.picture(0), max_tokens=5))) == expected
