"""A drafter for tests of speculation."""

import itertools
import random

from triptych.services.lm.speculation.drafters import Draft


class UnreliableDrafter:
    """Drafts the right tokens, spoils one in half of its drafts, and goes on past any end."""

    def __init__(self, right_tokens, seed=0):
        self._right_tokens, self._random = right_tokens, random.Random(seed)

    def propose(self, sequence):
        rng = self._random
        endless = itertools.chain(self._right_tokens(sequence), itertools.repeat(1))
        tokens = list(itertools.islice(endless, rng.choice([1, 2, 5, 20, 70])))
        if rng.random() < 0.5:
            tokens[rng.randrange(len(tokens))] ^= 1
        return Draft("test", tokens, 64) if rng.random() < 0.9 else None
