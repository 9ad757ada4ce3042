"""Prefill and decode replicas that change roles while they serve."""

import os
import random
import signal
import time

import pytest
import yaml

from support.cluster import eventually, local_cluster, paused, question, tokens_of
from support.load import answers, under_load
from support.processes import served, triptych
from support.rays import ray_cluster
from triptych.services.config.topology import Role

SPLIT = {"encoder": {}, "prefill": {"replicas": 2}, "decode": {"replicas": 2}}
OTHER = {"prefill": Role.DECODE, "decode": Role.PREFILL}


@pytest.fixture(scope="module")
def cluster(vision_model):
    with local_cluster(vision_model, pools=SPLIT, local_prefill_tokens=16) as cluster:
        yield cluster


def in_role(cluster, role):
    return [replica for replica in cluster.launcher.replicas if replica.pool.role == role]


def switch(replica):
    role = OTHER[replica.pool.role]
    replica.switch_role(role.value, role)


def test_switching_again_and_again_under_load_changes_no_answer_and_repeats_no_work(cluster):
    expected, rng, resumes = answers(cluster), random.Random(0), cluster.metric("resumes_total")
    with under_load(cluster) as results:
        for _ in range(30):
            count, roles = len(results), [role for role in OTHER if len(in_role(cluster, role)) > 1]
            switch(rng.choice(in_role(cluster, rng.choice(roles))))
            if rng.random() < 0.7:  # Otherwise the gateway goes on in its old belief.
                cluster.status()
            eventually(lambda count=count: len(results) > count)
    assert all(tokens == expected[prompt] for prompt, tokens in results)
    assert cluster.metric("resumes_total") == resumes


def test_a_prompt_is_handed_to_another_replica_if_its_own_has_become_a_decoder(vision_model):
    with local_cluster(vision_model, "e-p-d") as cluster:
        prefill, decode = cluster.replica("prefill"), cluster.replica("decode")
        with paused(prefill.services[0].scheduler, "add") as entered:
            call = cluster.generate.future(question("Switch now"))
            assert entered.wait(60)
            switch(prefill)
            cluster.status()
        stages = {stage.name: stage.replica for stage in call.result().stages}
        assert (stages["prefill"], stages["decode"]) == (prefill.status().id, decode.status().id)


def workers(client):
    return {
        r.pid: r.role for r in client.status().replicas if r.role in OTHER and r.state == "ready"
    }


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_on_ray_a_switch_starts_no_process_and_outlasts_a_supervisor_and_a_crash(
    vision_model, tmp_path
):
    def scale(pool, size, source):
        result = triptych("scale", pool, size, "--from", source, "--address", ray.client.address)
        assert result.returncode == 0, result.stderr
        assert workers(ray.client).keys() == pids
        assert list(workers(ray.client).values()).count(pool) == size

    with ray_cluster(tmp_path) as ray:
        assert ray.deploy(vision_model, pools=SPLIT, precision="float32").returncode == 0
        expected, first = answers(ray.client), workers(ray.client)
        pids = first.keys()
        with under_load(ray.client) as results:
            scale("decode", 3, "prefill")
            scale("prefill", 3, "decode")
            switched = workers(ray.client)
            assert ray.deploy(vision_model, pools=SPLIT, precision="float32").returncode == 0
            assert workers(ray.client) == switched
            assert ray.client.metric("resumes_total") == 0

            moved = next(pid for pid in pids if switched[pid] != first[pid])
            os.kill(moved, signal.SIGKILL)
            after = eventually(
                lambda: moved not in (now := workers(ray.client)) and len(now) == 4 and now, 200
            )
            assert sorted(after.values()) == sorted(switched.values())
        assert len(results) > 10 and all(tokens == expected[prompt] for prompt, tokens in results)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_under_a_budget_the_supervisor_follows_the_traffics_shape(vision_model, tmp_path):
    auto = {"replicas": "auto", "scaling": {"shrink_after_seconds": 20}}
    fields = {"version": 1, "log_requests": False, "devices": 4, "threads": 1, "max_sequences": 2}
    fields |= {"slo": {"ttft_seconds": 1, "token_seconds": 0.02}, "speculate": "off"}
    fields["pools"] = {"encoder": {}, "prefill": auto, "decode": auto}
    (file := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(fields))

    def drive(request, until):
        """Keeps a dozen such requests in flight, each with nothing cached."""
        expected, deadline = tokens_of(cluster.generate(request)), time.monotonic() + 400
        while list(workers(cluster).values()).count(until) < 2:
            assert time.monotonic() < deadline, cluster.status()
            calls = []
            for _ in range(12):
                request.cache_salt = os.urandom(8).hex()
                calls.append(cluster.generate.future(request))
            assert all(tokens_of(call.result()) == expected for call in calls)

    with served(vision_model, "--config", file, "--precision", "float32") as cluster:
        pids = workers(cluster).keys()
        drive(question("Go", max_tokens=300), until="decode")
        drive(question("word " * 350, max_tokens=2), until="prefill")
        assert workers(cluster).keys() == pids
        printed = triptych("status", "--address", cluster.address).stdout
        assert "prefill 1 -> 2: of 3 devices, the pools need" in printed
        assert "Its SLO is 1 s to the first token and 0.02 s a token" in printed
        assert cluster.metric('pool_changes_total{cause="devices",pool="prefill"}')
