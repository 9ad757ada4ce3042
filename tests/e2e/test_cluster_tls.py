"""Whole clusters under mutual TLS, by each way of starting one."""

import contextlib
import socket
import ssl
from pathlib import Path

import grpc
import psutil
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.certificates import Authority, outsider, overwrite
from support.cluster import eventually, local_cluster, question, tokens_of
from support.fleet import fleet
from support.load import answers, under_load
from support.processes import background, free_ports, served, triptych, valkey_server
from support.rays import ray_cluster
from support.tiny import picture
from triptych.services.replica import ranks

SPLIT = {"local_prefill_tokens": 0, "kv_cache_mb": 64, "precision": "float32"}


@pytest.fixture
def files(tmp_path):
    return Authority(tmp_path).issue()


@pytest.fixture(scope="module")
def expected(shared_cluster):
    """The answers of a cluster without TLS."""
    return answers(shared_cluster)


def config_file(folder, model, files, **fields):
    fields |= {"version": 1, "model": str(model), "cluster_tls": files._asdict()}
    (file := folder / "cluster.yaml").write_text(yaml.safe_dump(SPLIT | fields))
    return file


def kv_transports(cluster):
    transfers = (t for replica in cluster.status().replicas for t in replica.transfers)
    return {transfer.transport for transfer in transfers if transfer.payload == "kv"}


def listening(pid):
    return {c.laddr for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}


def answers_grpc(address, ca=None, cert=None, key=None):
    """Asks for health, which needs no cluster token."""
    options = [("grpc.ssl_target_name_override", "triptych"), ("grpc.enable_http_proxy", 0)]
    pems = [path and Path(path).read_bytes() for path in (ca, key, cert)]
    if ca:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)
    else:
        channel = grpc.insecure_channel(address, options)
    with channel, contextlib.suppress(grpc.RpcError):
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
        return True
    return False


def assert_closed_to_outsiders(cluster, files, folder):
    """Tries the gRPC port of each replica but the gateway."""
    stranger = outsider(files, folder)
    addresses = [r.address for r in cluster.status().replicas if r.role != "gateway"]
    callers = [(), (files.ca,), stranger, files]
    reached = [[answers_grpc(address, *caller) for caller in callers] for address in addresses]
    assert reached and reached == [[False, False, False, True]] * len(addresses)


def test_separate_processes_answer_the_same_and_guard_every_port(
    vision_model, files, tmp_path, expected
):
    roles, stranger = ["store", "encoder", "prefill", "decode"], outsider(files, tmp_path)
    settings = SPLIT | {"cluster_tls": files._asdict(), "kv_transport": "tcp"}
    with fleet(vision_model, tmp_path, roles, **settings) as cluster:
        assert answers(cluster) == expected
        assert (kv_transports(cluster), cluster.metric("direct_units_total")) == ({"tcp"}, 0)
        assert_closed_to_outsiders(cluster, files, tmp_path)
        workers = [node for node in cluster.nodes if node.role != "gateway"]
        others = [a for n in workers for a in listening(n.process.pid) if a.port != n.port]
        assert others  # Those of the tcp transport.
        contexts = [ssl.create_default_context(cafile=files.ca) for _ in range(2)]
        contexts[1].load_cert_chain(stranger.cert, stranger.key)
        for address in others:
            for context in contexts:
                plain = socket.create_connection(address)
                with (
                    context.wrap_socket(plain, server_hostname="triptych") as connection,
                    pytest.raises(ssl.SSLError, match=r"CERTIFICATE_REQUIRED|UNKNOWN_CA"),
                ):
                    connection.recv(1)


def test_a_bad_file_stops_the_start_in_one_line(text_model, tmp_path):
    expired = Authority(tmp_path).issue(days=-1)
    result = triptych("run", "store", "--config", config_file(tmp_path, text_model, expired))
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"error: cluster_tls: {expired.cert} ") and "has expired" in line


@pytest.mark.slow
def test_a_gateway_says_why_it_cannot_reach_a_replica_without_tls(text_model, files, tmp_path):
    lm, grpc_port, http_port = free_ports(3)
    own = ("--config", config_file(tmp_path, text_model, files), "--peer", f"127.0.0.1:{lm}")
    ports = ("--grpc-port", grpc_port, "--http-port", http_port)
    with (
        background("run", "lm", text_model, "--grpc-port", lm, "--kv-cache-mb", 64),
        background("run", "gateway", *own, *ports) as gateway,
    ):
        eventually(lambda: f"127.0.0.1:{lm} refuses this gateway" in gateway.output(), 120)


@pytest.mark.slow
def test_a_new_ca_needs_no_restart(text_model, files, tmp_path):
    settings, request = SPLIT | {"cluster_tls": files._asdict()}, question("Go on")
    with fleet(text_model, tmp_path, ["prefill", "decode"], **settings) as cluster:
        before = tokens_of(cluster.generate(request))
        overwrite(files, Authority(tmp_path).issue())
        # Open connections would hide stale credentials, so the gateway and decode must make new.
        prefill = cluster.nodes[0]
        prefill.process.kill()
        prefill.process.wait()
        prefill.start()
        request.cache_salt = "again"
        assert tokens_of(cluster.generate(request, timeout=120)) == before
        assert_closed_to_outsiders(cluster, files, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--no-ray",)])
def test_serve(vision_model, files, tmp_path, expected, flags):
    config = config_file(tmp_path, vision_model, files)
    with served(vision_model, "--config", config, "--topology", "e-p-d", *flags) as cluster:
        assert answers(cluster) == expected
        assert kv_transports(cluster) == {"shm"}
        assert_closed_to_outsiders(cluster, files, tmp_path)
    assert cluster.process.returncode == 0


@pytest.mark.slow
def test_embeddings_pass_through_valkey(vision_model, tmp_path, expected):
    [port], authority = free_ports(1), Authority(tmp_path)
    ca, cert, key = authority.issue("IP:127.0.0.1")
    own = ("--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key)
    settings = {"cluster_tls": authority.issue()._asdict(), "ec": f"valkeys://127.0.0.1:{port}"}
    with (
        valkey_server("--tls-port", port, *own),
        local_cluster(vision_model, **settings) as cluster,
    ):
        assert answers(cluster) == expected
        assert cluster.metric("direct_units_total") == 0
        assert cluster.generate(question("Again", picture(100))).usage.encoded_units == 0


@pytest.mark.slow
@pytest.mark.parametrize("has_tls", [True, False])
def test_ranks_listen_only_on_loopback(text_model, files, monkeypatch, has_tls):
    join = ranks.FollowerRanks.join
    # On Ray, a replica gives its node's address. This one stands for it.
    monkeypatch.setattr(ranks.FollowerRanks, "join", lambda r, _, k: join(r, "127.0.0.2", k))
    monkeypatch.setattr(ranks.os, "environ", ranks.os.environ.copy())
    before, pools = set(psutil.Process().children()), {"lm": {"tensor_parallel": 2}}
    tls = files._asdict() if has_tls else None
    with local_cluster(text_model, pools=pools, cluster_tls=tls) as cluster:
        assert len(tokens_of(cluster.generate(question("Go")))) == 12
        [follower] = set(psutil.Process().children()) - before
        ends = [end for c in follower.net_connections() for end in (c.laddr, c.raddr) if end]
        assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}


@pytest.mark.slow
def test_deploy_replaces_every_pool_or_refuses(vision_model, tmp_path, expected):
    def deploy(files):
        pools = {"prefill": {"with_encoder": True}, "decode": {}}
        return ray.deploy(vision_model, pools=pools, cluster_tls=files and files._asdict(), **SPLIT)

    def pids():
        return {replica.pid for replica in ray.client.status().replicas}

    authority = Authority(tmp_path)
    first, second = authority.issue(), authority.issue()
    with ray_cluster(tmp_path) as ray:
        assert deploy(None).returncode == 0
        assert "cluster_tls: it cannot be turned on" in deploy(first).stderr
        assert answers(ray.client) == expected
        triptych("undeploy", "--ray-address", ray.address)
        assert deploy(first).returncode == 0
        eventually(lambda: answers_grpc(ray.client.address))
        before = pids()
        with under_load(ray.client) as results:
            assert "cluster_tls: it cannot be turned off" in deploy(None).stderr
            assert "`ca` cannot move" in deploy(Authority(tmp_path).issue()).stderr
            assert pids() == before
            assert deploy(second).returncode == 0
        assert results and all(tokens == expected[number] for number, tokens in results)
        assert pids().isdisjoint(before)
        assert_closed_to_outsiders(ray.client, second, tmp_path)


@pytest.mark.slow
def test_ranks_are_not_spread_over_nodes(text_model, files, tmp_path):
    pools = {"lm": {"tensor_parallel": 2, "resources": {"slot": 1}}}
    with ray_cluster(tmp_path, slot=1) as ray:
        ray.add_node(resources={"slot": 1})
        config = ray.write(text_model, pools=pools, cluster_tls=files._asdict())
        with background("deploy", config, "--ray-address", ray.address) as deploying:
            cause = "with cluster_tls, tensor_parallel ranks cannot span nodes"
            eventually(lambda: cause in deploying.output() or deploying.poll() is not None, 300)
            assert deploying.poll() is None
            ray.add_node(resources={"slot": 2})
            assert deploying.wait(300) == 0
        assert len(tokens_of(ray.client.generate(question("Go"), wait_for_ready=True))) == 12
