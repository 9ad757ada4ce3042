"""Keeps a text from spelling tokens, by putting a secret break inside each spelling."""

import re
from collections.abc import Collection


class Escaper:
    """Finds and breaks up the spellings of some tokens. The tokenizer takes the breaks out."""

    def __init__(self, names: Collection[str], break_: str) -> None:
        longest_first = sorted(names, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._break = break_
        self._prefixes = {name[:end] for name in names for end in range(1, len(name))}
        self._longest = max(map(len, names), default=0)

    def escape(self, text: str) -> str:
        """Breaks up each token in a text, and any that the next part could end."""
        while self.pattern.search(text):  # This repeats in case two tokens overlap.
            before = text
            text = self.pattern.sub(self._broken, text)
            if text == before:
                break
        end = len(text.rstrip())  # A template may trim the white space at the end.
        for start in reversed(range(max(0, end - self._longest), end)):
            if text[start:end] in self._prefixes:
                text = text[: start + 1] + self._break + text[start + 1 :]
                end += len(self._break)
        return text

    def _broken(self, match: re.Match[str]) -> str:
        return match[0][0] + self._break + match[0][1:] if len(match[0]) > 1 else match[0]
