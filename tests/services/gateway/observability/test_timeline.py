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


def test_no_stage_counts_the_outage_between_two_attempts(clock):
    timeline = Timeline("gateway")
    timeline.add("prefill", "prefill", start=10, count=9, working=1, end=11)
    timeline.add("decode", "lost", start=11, count=5, working=2, end=13)
    timeline.begin_attempt()
    timeline.add("prefill", "prefill", start=50, count=5, working=1, end=52)
    timeline.add("decode", "new", start=52, count=5, working=4, end=56)
    assert [stage.duration_seconds for stage in timeline.stages()] == [1, 2, 2, 4]
    assert timeline.stage_times() == {
        "prefill": StageTime(seconds=3, working_seconds=2),
        "decode": StageTime(seconds=6, working_seconds=6),
    }


def test_endless_preemptions_make_a_bounded_number_of_stages(clock):
    timeline = Timeline("gateway")
    for second in range(10, 110):
        timeline.add("decode", "lm", start=second, count=1, working=0.5, end=second + 0.5)
        timeline.begin_attempt()
    assert len(timeline.stages()) == timeline_module.MAX_ATTEMPTS
    assert timeline.stage_times()["decode"].working_seconds == 50
