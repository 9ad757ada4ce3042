"""What a replica has measured, for the supervisor to size pools by an SLO."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from triptych.services.runtime.step_times import StepSample

# A gateway keeps so many of a model's latest requests, for at most so long. Most of them have
# ended, even if limits.requests are running.
RECORDS = 2048
RECORD_SECONDS = 300


class Verdict(StrEnum):
    """How a request stands to its model's SLO."""

    MET = "met"
    TTFT = "ttft"  # Its first token was late.
    TOKEN = "token"  # Its later tokens were slow.
    FAILED = "failed"  # It was refused for load, or failed through no fault of its own.


class RequestRecord(NamedTuple):
    """A request that may still be running. Its counts are those so far."""

    age: float  # The seconds since it arrived.
    prompt_tokens: int
    cached_tokens: int
    media_units: int
    encoded_units: int
    media_rows: int
    generated_tokens: int
    max_tokens: int
    ended: bool
    verdict: Verdict | None


@dataclass
class Measurements:
    """Each of a replica's services fills in its own fields."""

    lm_steps: list[StepSample] = field(default_factory=list)
    lm_limits: tuple[int, ...] = ()  # The last fields of LmCosts.
    encoder_steps: list[StepSample] = field(default_factory=list)
    batch_units: int = 1
    requests: dict[str, list[RequestRecord]] = field(default_factory=dict)  # By the model's key.
