from types import SimpleNamespace

import pytest

from triptych.services.gateway.observability import timeline as timeline_module
from triptych.services.gateway.observability.timeline import StageTime, Timeline


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=10.0)
    monkeypatch.setattr(timeline_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_overlapping_waits_count_once_and_an_open_one_counts_so_far(clock):
    timeline = Timeline("gateway")
    with timeline.waiting("encoder"):
        clock.now += 1
        with timeline.waiting("encoder"):
            clock.now += 2
    clock.now += 4
    with timeline.waiting("encoder"):
        clock.now += 8
        assert timeline.queue_seconds() == {"encoder": 11}
    assert timeline.queue_seconds() == {"encoder": 11}


def test_a_stage_spans_its_replicas(clock):
    timeline = Timeline("gateway")
    timeline.add("encode", "one", start=11, count=1, working=1, end=13)
    timeline.add("encode", "two", start=12, count=1, working=2, end=16)
    assert timeline.stage_times() == {"encode": StageTime(seconds=5, working_seconds=3)}
