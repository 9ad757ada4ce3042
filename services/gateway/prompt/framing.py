"""Tokenises the texts of an embedder or a cross-encoder, as sentence-transformers would."""

import json
import string
from collections.abc import Sequence

import tokenizers

from triptych.runners.interface.errors import SetupError
from triptych.runners.models.pooling.family import PoolingFamily
from triptych.services.tokenizer.tokenizer import Tokenizer

WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Frame:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    def __init__(self, probe: tokenizers.Encoding) -> None:
        """`probe` is the tokenizer's encoding of texts of one token each."""
        # Each slot has a token, or else the index of the text that goes there; and a token type.
        self._slots = list(zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True))
        places = [place for place, text in enumerate(probe.sequence_ids) if text is not None]
        self.length = len(probe.ids) - len(places)
        self.start: list[int] = probe.ids[: places[0]]
        self.end: list[int] = probe.ids[places[-1] + 1 :]

    def around(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns the tokens of the framed texts, and their token types."""
        ids = list[int]()
        types = list[int]()
        for token, text, type_ in self._slots:
            own = [token] if text is None else texts[text]
            ids += own
            types += [type_] * len(own)
        return ids, types


class TextTokenizer:
    """A pooling model's tokenizer, with the frames that it puts around a text and a pair."""

    def __init__(self, family: PoolingFamily) -> None:
        self._config = family.texts
        self._tokenizer = Tokenizer(family.checkpoint)
        # The post-processor alone decides the frames, so it is tried on a vocabulary of one word.
        saved = json.loads(self._tokenizer.source)
        model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
        source = json.dumps({"model": model, "post_processor": saved["post_processor"]})
        probe = tokenizers.Tokenizer.from_str(source)
        self.single = Frame(probe.encode("a"))
        self.pair = Frame(probe.encode("a", "a"))
        self._spellings: dict[int, list[int]] = {}
        if saved["model"]["type"] == "Unigram":
            self._spellings = self._spell_special_tokens(saved["model"]["unk_id"])
        self._padding = [self._padding_token()] if self._config.is_padded else []

    def _padding_token(self) -> int:
        token = self._tokenizer.token_to_id(self._tokenizer.named_tokens.get("pad_token", ""))
        if token is None:
            raise SetupError("this model pads its texts, and its tokenizer has no pad_token")
        return token

    def _spell_special_tokens(self, unknown: int | None) -> dict[int, list[int]]:
        """A Unigram vocabulary, such as XLM-R's, has its special tokens among its plain pieces.

        So a user's text can yield them however it is escaped. This returns their letters' tokens.
        """
        tokenizer = self._tokenizer
        return {
            id_: [piece for piece in map(tokenizer.token_to_id, name) if piece is not None]
            for name, id_ in tokenizer.added_tokens.items()
            if tokenizer.special_token_in(name) and id_ != unknown
        }

    def encode(self, text: str, prompt: str = "") -> tuple[list[int], bool]:
        """Returns the unframed tokens of the checkpoint's prompt and a user's text.

        Of a text that cannot fit the context, only enough to fill it is read. The second result
        says whether all of it was.
        """
        tokenizer = self._tokenizer
        if self._config.drops_punctuation:
            text = text.translate(WITHOUT_PUNCTUATION)
        text = tokenizer.squeeze(text)
        most = self._config.max_length * tokenizer.longest_token
        whole = len(text) <= most
        text = text[:most]
        if self._config.lowercases:
            prompt = prompt.lower()
            text = text.lower()
        tokens = tokenizer.encode(prompt + tokenizer.escape(text))
        if not self._spellings.keys().isdisjoint(tokens):
            own = len(tokenizer.encode(prompt.rstrip()))
            tokens[own:] = [x for id_ in tokens[own:] for x in self._spellings.get(id_, [id_])]
        return tokens, whole

    def pad(self, tokens: list[int]) -> list[int]:
        """Fills the context after a framed text, if the model was trained so."""
        return tokens + self._padding * (self._config.max_length - len(tokens))

    def prompt_length(self, prompt: str) -> int:
        """Counts the first tokens of a framed text that `include_prompt: false` leaves out."""
        if not prompt:
            return 0
        tokens, _ = self.single.around(self.encode("", prompt)[0])
        ends_special = bool(tokens) and not self._tokenizer.text_bytes(tokens[-1])
        return len(tokens) - ends_special


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths that a pair keeps, when tokens are dropped from the longer text."""
    if first > second:
        return longest_first(second, first, room)[::-1]
    shorter = min(first, room // 2)
    return shorter, min(second, room - shorter)
