"""The masks that a GPU's step computes together, one token ahead of each sequence's history."""

from llguidance import LLMatcher

from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import GrammarCursor
from triptych.runners.models.registry import open_model
from triptych.services.tokenizer.grammars import GrammarCompiler
from triptych.services.tokenizer.tokenizer import Tokenizer


def test_masks_together_equal_masks_alone_and_one_fails_alone(text_model):
    family, grammar = open_model(str(text_model)), LLMatcher.grammar_from_regex("x[0-9]z")
    compiler = GrammarCompiler(family.checkpoint, family.decoder.vocab_size)
    x, one, z = Tokenizer(family.checkpoint).encode("x1z")
    places = [([], []), ([x], [z]), ([], [x]), ([x], [one])]  # The second breaks the grammar.
    cursors = [GrammarCursor(compiler.start(grammar), *place) for place in places]
    words, errors = cursors[0].matcher.token_bitmasks(cursors)
    assert list(errors) == [1] and isinstance(errors[1], GrammarError)
    for row in (0, 2, 3):
        matcher, history, following = cursors[row]
        expected = compiler.start(grammar).token_bitmask(history + following)
        assert words[row].tobytes() == matcher.token_bitmask(history + following) == expected
    assert len({words[row].tobytes() for row in (0, 2, 3)}) == 3
    compiler.close()
