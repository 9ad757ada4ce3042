"""The drafters, and the choice of how much to draft."""

import pytest

from triptych.runners.interface.request import MAX_DRAFTS, DraftCosts
from triptych.runners.interface.sampling import SamplingParams
from triptych.services.lm.sequence import Request, Sequence
from triptych.services.lm.speculation.drafters import NgramDrafter, PredictionDrafter
from triptych.services.lm.speculation.speculator import Speculator

PASSAGE = list(range(100, 200))


def sequence(*tokens, **options):
    return Sequence(
        list(tokens), Request(SamplingParams(answer_start=len(tokens)), 10_000, **options)
    )


def test_the_longest_earlier_match_is_continued():
    own, drafter = sequence(1, 2, 3, 4, 5, 9, 2, 3, 7, 8, 1), NgramDrafter()
    assert drafter.propose(own) is None
    own.tokens += [2, 3]
    assert (drafter.propose(own).tokens[:2], drafter.propose(own).matched) == ([4, 5], 3)
    own.tokens += [4, 5]
    assert (drafter.propose(own).tokens[0], drafter.propose(own).matched) == (9, 5)
    own.tokens += [6]
    assert drafter.propose(own) is None


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert NgramDrafter().propose(sequence(7, 1, 2, 1, 2)).tokens[:5] == [1, 2, 1, 2, 1]


def test_a_prediction_is_found_again_after_an_edit_at_the_next_place_that_fits():
    own = sequence(50, prediction=(1, 2, 3, 4, 5, 1, 2, 6, 1, 2, 7))
    drafter = PredictionDrafter(own)
    assert drafter.propose(own).tokens == list(own.request.prediction)
    own.tokens += [1, 2, 3]
    assert drafter.propose(own).tokens[0] == 4
    own.tokens += [40]
    assert drafter.propose(own) is None
    own.tokens += [1, 2]
    assert drafter.propose(own).tokens == [6, 1, 2, 7]
    own.tokens += [6, 1, 2, 7]
    assert drafter.propose(own) is None


def drafted(costs, sequences, matched=4):
    copying = [sequence(*PASSAGE, *PASSAGE[:matched]) for _ in range(sequences)]
    return sum(len(d.tokens) for d in Speculator(costs).choose(copying, sequences).values())


def test_fewer_tokens_are_drafted_as_rows_cost_more_or_the_batch_grows():
    assert drafted(DraftCosts(0.01), 1) > drafted(DraftCosts(0.2), 1) > drafted(DraftCosts(0.9), 1)
    assert drafted(DraftCosts(0.2), 1, matched=40) > drafted(DraftCosts(0.2), 1)
    assert drafted(DraftCosts(0.2), 16) == drafted(DraftCosts(0.01, step=5), 1) == 0
    assert drafted(DraftCosts(0.005), 16, matched=40) == MAX_DRAFTS


def test_a_doubtful_draft_fills_a_tile_of_rows_but_does_not_open_one():
    def rows(others, **tiles):
        doubtful = sequence(*PASSAGE, *PASSAGE[:2])
        drafts = Speculator(DraftCosts(0.02, **tiles)).choose([doubtful], 1 + others)
        return 1 + others + sum(len(draft.tokens) for draft in drafts.values())

    tiles = {"tile_rows": 16, "opening_rows": 10}
    assert rows(14, **tiles) == rows(15, **tiles) == 16
    assert rows(15) > 16, "a back end without tiles has no such edge"


@pytest.mark.parametrize("right", [True, False])
def test_drafts_that_were_not_run_still_teach_their_acceptance(right):
    speculator = Speculator(DraftCosts(0.6))

    def choose():
        own = sequence(*PASSAGE, *PASSAGE[:2], 1, *PASSAGE[50 : 52 if right else 54])
        chosen = speculator.choose([own], 1)
        own.tokens.append(PASSAGE[52] if right else 0)
        speculator.choose([own], 1)
        return bool(chosen)

    choices = [choose() for _ in range(10)]
    assert (choices[0], choices[-1]) == (not right, right)


def test_an_mtp_head_that_does_not_pay_is_only_probed():
    def asked(head):
        speculator = Speculator(DraftCosts(0.1, mtp_head=head))
        return sum(len(speculator.wanting_mtp_drafts([sequence(1)], 1)) for _ in range(32))

    assert (asked(None), asked(0.1), asked(0.9)) == (0, 32, 2)
