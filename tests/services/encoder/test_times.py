import pytest

from triptych.services.encoder import times
from triptych.services.encoder.times import EncoderTimes
from triptych.services.planning.costs import EncoderCosts


@pytest.mark.parametrize(
    ("beside", "decoding", "expected"), [(False, 0.3, 0.4), (True, 0.3, 0.3), (True, 0.05, 0.1)]
)
def test_decoding_counts_as_the_encoders_work(monkeypatch, beside, decoding, expected):
    measured = EncoderTimes(1.0, decodes_beside_tower=beside)
    for second in range(40):
        measured.add_decoding(decoding)
        monkeypatch.setattr(times.time, "monotonic", lambda now=second + 0.1: now)
        measured.add_batch([64], started=second)
        busy = measured.busy_seconds()
    planned = EncoderCosts.fit(measured.steps.samples(), 1).unit_seconds(64)
    assert [busy / 40, measured.unit_seconds, planned] == pytest.approx([expected] * 3)
