"""What the scheduler reports about a sequence, for its stream to act on."""

from dataclasses import dataclass

from triptych.runners.interface.request import SampledToken, Unit


@dataclass(frozen=True)
class EmbeddingsNeeded:
    """The encoder cache has reserved space for these units, and waits for their embeddings."""

    units: list[Unit]


@dataclass(frozen=True)
class BlocksReserved:
    """Decode has blocks for the prompt, and lacks its KV from this position on."""

    start: int


@dataclass(frozen=True)
class NewToken:
    sampled: SampledToken
    first: bool
    last: bool


class PrefillDone:
    """The prompt is computed. Its blocks stay as they are until the sequence is removed."""


@dataclass(frozen=True)
class SequenceLost:
    """This replica cannot go on with the sequence, but prefill can resume it."""

    cause: str


@dataclass(frozen=True)
class SequenceFailed:
    """The sequence would fail on any replica."""

    cause: str
    by_grammar: bool = False


Event = EmbeddingsNeeded | BlocksReserved | NewToken | PrefillDone | SequenceLost | SequenceFailed
