"""Compiles grammars with llguidance, on threads of their own.

A grammar's state is a function of the answer so far. So any replica can take a request over by
reading its tokens, and nothing more is handed on.
"""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2.utils import LRUCache
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from triptych.runners.interface.errors import GrammarError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.runtime.fair_threads import FairThreads
from triptych.services.runtime.fairness import Share
from triptych.services.tokenizer.end_tokens import end_token_ids
from triptych.services.tokenizer.tokenizer import Tokenizer

LIMITS = LLParserLimits(verbose_errors=False)
MASK_THREADS = 8  # The most that share the masks of one step on a GPU.
THREADS = 2  # For new grammars. Known ones have as many again.
KNOWN_GRAMMARS = 4096
BYTE_SECONDS = 1e-4  # A guess at the time that compiling takes, for each byte of a grammar.


@functools.cache
def _mask_threads() -> LLExecutor:
    return LLExecutor(min(MASK_THREADS, os.cpu_count() or 1))


class LlguidanceMatcher:
    """Follows one sequence through a grammar, and gives the tokens that may come next."""

    def __init__(self, matcher: LLMatcher, start: int) -> None:
        self._matcher = matcher
        self._consumed = start
        self._mask = b""
        self._words = 0  # The length of a mask in words of 32 bits, once there has been one.

    def token_bitmask(self, history: Sequence[int]) -> bytes:
        self._follow(history)
        self._mask = self._mask or self._matcher.compute_bitmask()
        self._words = len(self._mask) // 4
        if self._matcher.is_error():
            raise self._error()
        return self._mask

    def token_bitmasks(
        self, cursors: Sequence[tuple[Any, Sequence[int], Sequence[int]]]
    ) -> tuple[NDArray[np.int32], dict[int, Exception]]:
        """Takes GrammarCursors. llguidance's own threads do the work, without Python's lock."""
        for own, history, following in cursors:
            own._follow(history, following)
        words = np.empty((len(cursors), self._words), np.int32)
        rows = [(own._matcher, row) for row, (own, _, _) in enumerate(cursors)]
        fill_next_token_bitmask_par(_mask_threads(), rows, words)
        return words, {row: cursors[row][0]._error() for each, row in rows if each.is_error()}

    def _error(self) -> GrammarError:
        return GrammarError(self._matcher.get_error().strip()[:500])

    def forced_tokens(self, history: Sequence[int]) -> list[int]:
        self._follow(history)
        return self._matcher.compute_ff_tokens()

    def _follow(self, history: Sequence[int], following: Sequence[int] = ()) -> None:
        length = len(history) + len(following)
        if length > self._consumed:
            unread = following[max(0, self._consumed - len(history)) :]
            self._matcher.consume_tokens([*history[self._consumed :], *unread])
        elif length < self._consumed:  # A step failed after accepting drafts, and is retried.
            self._matcher.rollback(self._consumed - length)
        else:
            return
        self._consumed = length
        self._mask = b""


class GrammarCompiler:
    """Compiles and caches a model's grammars. It costs nothing until the first grammar comes."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, cache_size: int = 32) -> None:
        self._checkpoint = checkpoint
        self._size = vocab_size
        self._new_threads = FairThreads(THREADS, "new-grammar")
        self._known_threads = FairThreads(THREADS, "known-grammar")
        self._known = LRUCache(KNOWN_GRAMMARS)  # The hashes of grammars that have compiled here.
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(cache_size)(self._compile)

    def start(self, grammar: str, tokens: Sequence[int] = (), start: int = 0) -> LlguidanceMatcher:
        """Returns a matcher for an answer that begins at `tokens[start]`. Raises GrammarError."""
        compiled = self._compiled(grammar)
        with self._lock:  # A matcher serves one thread at a time.
            matcher = LlguidanceMatcher(compiled.deep_copy(), start)
        matcher.token_bitmask(tokens)
        return matcher

    async def start_async(
        self, grammar: str, tokens: Sequence[int], start: int, share: Share
    ) -> LlguidanceMatcher:
        """Runs `start` on the compiler's threads, where it holds up only other grammars.

        A grammar that was used before waits for no new one, even if it must be compiled again.
        """
        key = hash(grammar)
        threads = self._known_threads if key in self._known else self._new_threads
        start_matcher = functools.partial(self.start, grammar, tokens, start)
        matcher = await threads.run(start_matcher, share, len(grammar) * BYTE_SECONDS)
        self._known[key] = True
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        with self._lock:
            tokenizer = self._tokenizer
        return LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer = Tokenizer(self._checkpoint)
        size = max(self._size, tokenizer.size)
        ends = [id_ for id_ in end_token_ids(self._checkpoint, tokenizer) if id_ < size]
        if not ends:
            raise GrammarError("the model has no end-of-text token")
        try:
            return LLTokenizer(tokenizer.source, size, ends)
        except ValueError as error:
            raise GrammarError(f"the model's tokenizer cannot be constrained: {error}") from None

    def close(self) -> None:
        self._new_threads.close()
        self._known_threads.close()
