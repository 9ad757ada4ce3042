from triptych.runners.interface.request import SampledToken
from triptych.services.lm.events import NewToken, SequenceFailed
from triptych.services.lm.pacing import LONGEST_HOLD_SECONDS, Pacer

MIDDLE = NewToken(SampledToken(1), first=False, last=False)


def test_a_lone_stream_gets_each_token_at_once_unless_they_outrun_the_eye():
    pacer = Pacer()
    assert all(pacer.release([("a", MIDDLE)], 1, 100 + n * 0.02, 0.02) for n in range(9))
    sizes = [len(pacer.release([("a", MIDDLE)], 1, 200 + n * 0.004, 0.004)) for n in range(20)]
    assert 1 < max(sizes) <= 8


def test_a_crowd_shares_frames_but_is_never_silent_for_long():
    pacer, step = Pacer(), 0.04
    sizes = [len(pacer.release([("a", MIDDLE)], 100, 100 + n * step, step)) for n in range(50)]
    assert 2 < max(sizes) <= LONGEST_HOLD_SECONDS / step
    assert sum(sizes) + len(pacer.release([], 0, 102, 0)) == 50


def test_an_urgent_event_takes_its_own_tokens_along_in_order():
    pacer, failed = Pacer(), SequenceFailed("why")
    pacer.release([("a", MIDDLE)], 100, 100, 0)
    assert not pacer.release([("a", MIDDLE), ("b", MIDDLE)], 100, 100.01, 0)
    assert pacer.release([("a", failed)], 100, 100.02, 0) == [("a", MIDDLE), ("a", failed)]
