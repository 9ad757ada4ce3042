"""Chooses the drafts that raise a step's expected tokens a second."""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from triptych.runners.interface.request import MAX_DRAFTS, DraftCosts
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.speculation.acceptance import AcceptanceRates
from triptych.services.lm.speculation.drafters import Draft, Drafter, MtpDrafter, drafters_for

MAX_SEQUENCES = 32  # A larger batch has little arithmetic to spare, and drafting costs the host.
PROBE_STEPS = 16  # An MTP head that does not pay is still asked this often, in case it starts to.
# Matrix units take rows in tiles. On AMX, the row that opens a tile costs as much as ten others.
TILE_ROWS, NEW_TILE_ROWS = 16, 10


@dataclass
class _Drafting:
    """One sequence's drafters, and what they last proposed, at which of its lengths."""

    drafters: list[Drafter]
    length: int = 0
    drafts: list[Draft] = field(default_factory=list)


class Speculator:
    """A step's rate is its tokens over its time. A drafted token raises that if its chance of being
    accepted is more than the tokens that the step would make in the time that its row adds."""

    def __init__(self, costs: DraftCosts) -> None:
        self._costs, self._acceptance, self._steps = costs, AcceptanceRates(), 0
        self._drafting: dict[Sequence, _Drafting] = {}

    def forget(self, sequence: Sequence) -> None:
        self._drafting.pop(sequence, None)

    def choose(self, decoding: Collection[Sequence], rows: int) -> dict[Sequence, Draft]:
        """Returns drafts for a step of so many rows, in which these sequences decode."""
        if not 0 < len(decoding) <= MAX_SEQUENCES:
            return {}
        row_cost, plain_rate = self._costs.row, self._plain_rate(rows)
        best = {s: found for s in decoding if (found := self._best(s, plain_rate * row_cost))}
        offers = [(chance, s) for s, (chances, _) in best.items() for chance in chances]
        offers.sort(key=lambda offer: -offer[0])
        tokens, cost = float(rows), rows / plain_rate + self._costs.step
        best_rate, taken = plain_rate, 0
        for index, (chance, _) in enumerate(offers[:MAX_DRAFTS]):
            opens_tile = (rows + index) % TILE_ROWS == 0
            tokens, cost = tokens + chance, cost + row_cost * (NEW_TILE_ROWS if opens_tile else 1)
            if tokens / cost > best_rate:
                best_rate, taken = tokens / cost, index + 1
        counts = Counter(sequence for _, sequence in offers[:taken])
        return {
            s: draft._replace(tokens=draft.tokens[: counts[s]])
            for s, (_, draft) in best.items()
            if counts[s]
        }

    def wanting_mtp_drafts(self, decoding: Collection[Sequence], rows: int) -> list[Sequence]:
        """The sequences for which this step should ask the model's MTP head."""
        costs, self._steps = self._costs, self._steps + 1
        if costs.mtp_head is None or not 0 < len(decoding) <= MAX_SEQUENCES:
            return []
        cost = costs.row + (costs.mtp_head + costs.step) / len(decoding)
        floor = self._plain_rate(rows) * cost if self._steps % PROBE_STEPS else 0
        rate = self._acceptance.rate
        return [s for s in decoding if rate(MtpDrafter.NAME, _greedy(s), MtpDrafter.TRUST) > floor]

    def _plain_rate(self, rows: int) -> float:
        return rows / (1 + self._costs.row * (rows - 1))

    def _best(self, sequence: Sequence, floor: float) -> tuple[list[float], Draft] | None:
        """The draft that promises most, with its tokens' chances."""
        best, most = None, 0.0
        for draft in self._propose(sequence):
            # The sequence can then end only at the token after its drafts.
            room = sequence.max_length - len(sequence.tokens) - 1
            usable = itertools.takewhile(
                lambda t: t not in sequence.stop_tokens, draft.tokens[:room]
            )
            draft = draft._replace(tokens=list(usable))
            chances = self._acceptance.chances(draft, _greedy(sequence), floor)
            if (gain := sum(chances) - floor * len(chances)) > most:
                best, most = (chances, draft), gain
                if draft.drafter == "prediction":  # So that usage credits the client's prediction.
                    break
        return best

    def _propose(self, sequence: Sequence) -> list[Draft]:
        if sequence not in self._drafting:
            self._drafting[sequence] = _Drafting(drafters_for(sequence))
        own = self._drafting[sequence]
        if own.length != len(sequence.tokens):
            for draft in own.drafts:
                self._acceptance.observe(draft, _greedy(sequence), sequence.tokens[own.length :])
            own.drafts = list(filter(None, (each.propose(sequence) for each in own.drafters)))
            own.length = len(sequence.tokens)
        return own.drafts


def _greedy(sequence: Sequence) -> bool:
    return not sequence.sampling_params.temperature
