"""A model's latest requests, and how they stand to its SLO."""

import time
from collections import deque
from typing import NamedTuple

from triptych.protos.v1.admin_pb2 import SloStatus
from triptych.services.config.settings import Slo
from triptych.services.gateway.request.result import RequestResult
from triptych.services.runtime.measurements import RECORD_SECONDS, RECORDS, RequestRecord, Verdict

OUR_FAILURES = ("overloaded", "unavailable", "timeout", "internal")
VERDICTS = 512  # Attainment is of at most so many requests.


def judge(result: RequestResult, arrived: float, slo: Slo) -> Verdict | None:
    """Judges a request as it ends. One that makes no tokens has its whole time as its first's."""
    if result.outcome in OUR_FAILURES:
        return Verdict.FAILED
    if result.is_paced_by_client:
        return None
    if not result.usage.prompt_tokens or result.outcome not in ("ok", "cancelled"):
        return None
    if (result.first_token_at or time.monotonic()) - arrived > slo.ttft:
        return Verdict.TTFT
    if result.outcome == "cancelled" and not result.first_token_at:
        return None
    later_tokens = max(1, result.usage.completion_tokens / result.choices - 1)
    is_slow = (result.last_token_at - result.first_token_at) / later_tokens > slo.token
    return Verdict.TOKEN if is_slow else Verdict.MET


class _Arrival(NamedTuple):
    time: float
    result: RequestResult


class _Judgement(NamedTuple):
    time: float
    verdict: Verdict


class RecentRequests:
    """Holds requests from their arrival, since those that queue for long matter most."""

    def __init__(self) -> None:
        self._requests: deque[_Arrival] = deque(maxlen=RECORDS)
        self._verdicts: deque[_Judgement] = deque(maxlen=VERDICTS)

    def add(self, arrived: float, result: RequestResult) -> None:
        self._requests.append(_Arrival(arrived, result))

    def add_verdict(self, verdict: Verdict) -> None:
        self._verdicts.append(_Judgement(time.monotonic(), verdict))

    def status(self, slo: Slo) -> SloStatus:
        since = time.monotonic() - RECORD_SECONDS
        verdicts = [verdict for at, verdict in self._verdicts.copy() if at > since]
        return SloStatus(
            requests=len(verdicts),
            met=verdicts.count(Verdict.MET),
            **slo.model_dump(exclude_none=True),
        )

    def records(self) -> list[RequestRecord]:
        """Leaves out the requests that ended without asking anything of the pools."""
        now = time.monotonic()
        return [
            RequestRecord(
                age=now - arrived,
                prompt_tokens=result.usage.prompt_tokens,
                cached_tokens=result.usage.cached_tokens,
                media_units=result.usage.media_units,
                encoded_units=result.usage.encoded_units,
                media_rows=result.media_rows,
                generated_tokens=result.usage.completion_tokens,
                max_tokens=result.max_tokens,
                ended=result.ended,
                verdict=result.verdict,
            )
            for arrived, result in self._requests
            if result.usage.prompt_tokens or result.verdict or not result.ended
        ]
