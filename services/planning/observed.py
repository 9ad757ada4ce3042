"""The traffic that gateways are seeing now, from their records of the latest requests."""

from collections.abc import Sequence

from triptych.services.planning.traffic import RequestShape, Traffic
from triptych.services.runtime.measurements import RECORD_SECONDS, RECORDS, RequestRecord

# The window is this long, or longer until it has so many requests. Their rate is then known to
# about an eighth.
WINDOW_SECONDS, WINDOW_REQUESTS = 20, 60


def observed_traffic(gateways: Sequence[Sequence[RequestRecord]]) -> Traffic | None:
    """Takes each gateway's records. None means that no request has come lately."""
    records = sorted((r for own in gateways for r in own if r.age <= RECORD_SECONDS), key=_age)
    enough = records[WINDOW_REQUESTS - 1].age if len(records) >= WINDOW_REQUESTS else RECORD_SECONDS
    window, rate = max(WINDOW_SECONDS, enough), 0.0
    for own in gateways:
        # A busy gateway's records do not reach so far back.
        reach = min(window, max(map(_age, own))) if len(own) > RECORDS / 2 else window
        rate += sum(record.age <= reach for record in own) / max(reach, 1e-3)
    known = [record for record in records if record.prompt_tokens]
    recent = [record for record in known if record.age <= window] or known
    return Traffic(rate, _shapes(recent)) if recent and rate else None


def _age(record: RequestRecord) -> float:
    return record.age


def _shapes(records: Sequence[RequestRecord]) -> list[RequestShape]:
    """Completes the requests that are still running, by what the others have turned out to be."""
    begun = [record for record in records if record.generated_tokens]
    units = sum(record.media_units for record in begun)
    new_share = sum(record.encoded_units for record in begun) / units if units else 1
    cached_share = sum(r.cached_tokens for r in begun) / max(1, sum(r.prompt_tokens for r in begun))
    # The tokens made for each answer that has ended. Unlike the mean of those answers, this is not
    # misled when only the short ones have had time to end.
    to_come = sum(r.generated_tokens for r in begun) // max(1, sum(r.ended for r in begun))
    shapes = []
    for r in records:
        answer = r.generated_tokens if r.ended else min(r.max_tokens, r.generated_tokens + to_come)
        cached, new_units = r.cached_tokens, r.encoded_units
        if r.max_tokens and not r.generated_tokens:
            cached, new_units = (
                int(r.prompt_tokens * cached_share),
                round(r.media_units * new_share),
            )
        rows = r.media_rows // max(1, r.media_units)
        shapes.append(RequestShape(r.prompt_tokens, max(1, answer), cached, new_units, rows))
    return shapes
