"""The released metrics, and each role's gauges."""

import json
import math

import pytest
from prometheus_client.parser import text_string_to_metric_families

from triptych import InvalidRequestError

from .checkpoint import picture
from .facts import assert_kept, shape
from .processes import triptych

BOUNDS = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, math.inf}
NAMED_LABELS = ("outcome", "source", "memo", "stage", "role")  # Whose values are ours to keep.
FAULTS = [("One", {"top_p": 2}), ("One", {"model": "another"}), (b"junk", {}), ("a" * 3000, {})]


def scrape(cluster):
    return list(text_string_to_metric_families(cluster.http.get("/metrics").text))


def total(cluster, name):
    return sum(s.value for family in scrape(cluster) for s in family.samples if s.name == name)


@pytest.fixture(scope="module")
def clusters(apart, upgraded):
    """Between them they have every role, and have seen hits, misses and refusals."""
    for cluster in (apart, upgraded):
        options = {"max_tokens": 4, "ignore_eos": True, "cache_salt": "metrics"}
        cluster.client.encode([picture()], cache_salt="metrics")
        for opening in ("One", "Two"):
            cluster.client.generate([opening, picture()], **options)
        for prompt, fault in FAULTS:
            with pytest.raises(InvalidRequestError):
                cluster.client.generate(prompt, **fault)
        cluster.status()  # The gateway asks each replica afresh.
    return apart, upgraded


def metric_facts(family):
    for sample in family.samples:
        if sample.name.endswith("_created"):  # The library's own.
            continue
        yield f"{sample.name}: {family.type}"
        for label, value in sample.labels.items():
            yield f"{sample.name}{{{label}{f'={value}' * (label in NAMED_LABELS)}}}"


def test_every_metric_keeps_its_type_and_labels(clusters):
    families = [family for cluster in clusters for family in scrape(cluster)]
    assert_kept("metrics.txt", (fact for family in families for fact in metric_facts(family)))


@pytest.mark.parametrize("name", ["first_token", "token", "stage", "unit_wait", "unit"])
def test_a_histogram_keeps_its_buckets(clusters, name):
    [family] = [f for f in scrape(clusters[0]) if f.name == f"triptych_{name}_seconds"]
    assert {float(s.labels["le"]) for s in family.samples if "le" in s.labels} >= BOUNDS


def test_the_counters_count_what_they_did(apart):
    names = ("requests", "encoded_units", "media_files", "prompt_tokens", "generated_tokens")
    before = [total(apart, f"triptych_{name}_total") for name in names]
    reply = apart.client.generate(picture(), max_tokens=5, ignore_eos=True, cache_salt="counted")
    after = [total(apart, f"triptych_{name}_total") for name in names]
    grown = [new - old for new, old in zip(after, before, strict=True)]
    assert grown == [1, 3, 1, reply.usage.prompt_tokens, 5]


def test_admin_status_keeps_each_roles_gauges(clusters):
    replicas = [replica for cluster in clusters for replica in cluster.status().replicas]
    assert_kept("gauges.txt", (f"{r.role} {name}" for r in replicas for name in sorted(r.gauges)))


def test_the_status_command_keeps_its_json(clusters):
    statuses = [json.loads(triptych("status", "--json", "--address", c.address)) for c in clusters]
    replicas = [replica for status in statuses for replica in status["replicas"]]
    gauges = [f"{r['role']} {name}" for r in replicas for name in sorted(r.pop("gauges"))]
    assert_kept("gauges.txt", gauges)
    assert_kept("status.txt", (fact for status in statuses for fact in shape(status)))
