"""The present traffic, from gateways' records."""

import pytest

from triptych.services.planning.observed import observed_traffic
from triptych.services.runtime.measurements import RECORDS, RequestRecord

ENDED = RequestRecord(0, 100, 20, 4, 2, 256, 50, 4096, True, None)


def steady(rate, since=0, **fields):
    return [ENDED._replace(age=since + (n + 0.5) / rate, **fields) for n in range(RECORDS)]


@pytest.mark.parametrize("rate", [0.05, 1, 10, 1000])
def test_the_rates_of_gateways_add_up_however_far_their_records_reach(rate):
    assert observed_traffic([steady(rate), steady(2 * rate), []]).rate == pytest.approx(
        3 * rate, rel=0.05
    )


def test_traffic_that_has_stopped_fades_and_then_ends():
    assert observed_traffic([steady(5, since=100)]).rate < 1
    assert observed_traffic([steady(5, since=301)]) is None


def test_a_request_that_still_waits_is_taken_to_be_like_the_others():
    waiting = ENDED._replace(cached_tokens=0, encoded_units=0, generated_tokens=0, ended=False)
    shapes = observed_traffic([[ENDED, ENDED, waiting]]).shapes
    assert {shape[:5] for shape in shapes} == {(100, 50, 20, 2, 64)}


def test_long_answers_count_as_long_before_they_end_but_not_past_their_limit():
    counts = (10, 4096), (300, 400), (600, 4096)
    running = [
        ENDED._replace(generated_tokens=n, max_tokens=most, ended=False) for n, most in counts
    ]
    answers = [shape.answer_tokens for shape in observed_traffic([[ENDED, *running]]).shapes]
    assert answers == [50, (50 + 400 + 1200) // 3, 400, 1200]


def test_answers_that_outlast_the_window_have_their_real_length():
    """Each has 600 tokens and takes a minute."""
    records = [
        r._replace(generated_tokens=min(600, int(10 * r.age)), ended=r.age >= 60) for r in steady(5)
    ]
    assert {shape.answer_tokens for shape in observed_traffic([records]).shapes} == {600}
