"""The traffic that gateways are seeing now, from their records of the latest requests."""

from collections.abc import Mapping, Sequence

from triptych.services.planning.traffic import RequestShape, Traffic
from triptych.services.runtime.measurements import RECORD_SECONDS, RECORDS, RequestRecord

# The window is this long, or longer until it has so many requests. Their rate is then known to
# about an eighth.
WINDOW_SECONDS = 20
WINDOW_REQUESTS = 60


def observed_traffic(gateways: Sequence[Sequence[RequestRecord]]) -> Traffic | None:
    """Takes each gateway's records. None means that no request has come lately."""
    fresh = (record for own in gateways for record in own if record.age <= RECORD_SECONDS)
    records = sorted(fresh, key=lambda record: record.age)
    enough = records[WINDOW_REQUESTS - 1].age if len(records) >= WINDOW_REQUESTS else RECORD_SECONDS
    window = max(WINDOW_SECONDS, enough)
    rate = 0.0
    for own in gateways:
        # A busy gateway's records do not reach so far back.
        reach = min(window, max(r.age for r in own)) if len(own) > RECORDS / 2 else window
        rate += sum(record.age <= reach for record in own) / max(reach, 1e-3)
    known = [record for record in records if record.prompt_tokens]
    recent = [record for record in known if record.age <= window] or known
    # The window may be too short for any answer in it to have ended.
    longest = max((record.age for record in known if not record.ended), default=0)
    answers = _answer_lengths([r for r in known if r.age <= max(recent[-1].age, 1.5 * longest)])
    return Traffic(rate, _shapes(recent, answers)) if recent and rate else None


def _answer_lengths(records: Sequence[RequestRecord]) -> dict[RequestRecord, int]:
    """Takes a running answer to become as long as the mean of those that have come further, which
    is Kaplan and Meier's estimate. The mean of the ended ones would miss the long ones."""
    lengths = {}
    total = 0
    ordered = sorted(records, key=lambda r: (-r.generated_tokens, not r.ended))
    for further, record in enumerate(ordered):
        length = record.generated_tokens
        if not record.ended:
            length = min(record.max_tokens, total // further if further else 2 * length)
        lengths[record] = length = max(1, length, record.generated_tokens)
        total += length
    return lengths


def _shapes(
    records: Sequence[RequestRecord], answers: Mapping[RequestRecord, int]
) -> list[RequestShape]:
    """Takes a request that still waits to find as much in the caches as the others have."""
    begun = [record for record in records if record.generated_tokens]
    units = sum(record.media_units for record in begun)
    new_share = sum(record.encoded_units for record in begun) / units if units else 1
    cached_share = sum(r.cached_tokens for r in begun) / max(1, sum(r.prompt_tokens for r in begun))
    shapes = []
    for r in records:
        cached = r.cached_tokens
        new_units = r.encoded_units
        if r.max_tokens and not r.generated_tokens:
            cached = int(r.prompt_tokens * cached_share)
            new_units = round(r.media_units * new_share)
        rows = r.media_rows // max(1, r.media_units)
        shapes.append(RequestShape(r.prompt_tokens, answers[r], cached, new_units, rows))
    return shapes
