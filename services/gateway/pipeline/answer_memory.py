"""Counts what an answer holds against the gateway's memory limits."""

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.errors import RequestError, too_large

TOKEN_BYTES = 48  # A token's id and its text, as Python objects.
ENTRY_BYTES = 128  # One logprob in a response, or one token of a returned prompt.
PACKED_ENTRY_BYTES = 16  # One logprob that waits for a stream's reader.
# An answer of unknown length counts as this long from the start, and by this much more each time
# that it gets there.
STEP_TOKENS = 512


def reserve_answer(ticket: AdmissionTicket, size: int, advice: str, held: int = 0) -> None:
    """Sets an answer's part of its request's bytes from `held` to `size`. Raises RequestError."""
    total = ticket.bytes - held + size
    if total > ticket.limits.request_bytes:
        limit = f"{ticket.limits.request_mb:g} MiB (limits.request_mb)"
        cause = f"the request and its answer would hold {total / 2**20:.1f} MiB, more than {limit}"
        raise too_large(f"{cause}; {advice}")
    ticket.reserve(total)


class AnswerMemory:
    """The bytes that one request's generated tokens and logprobs hold. Raises RequestError."""

    def __init__(
        self, ticket: AdmissionTicket, expected_tokens: int, most_tokens: int, logprobs_each: int
    ) -> None:
        """The tokens are for all choices together, and `logprobs_each` is for one token."""
        self._most_tokens = most_tokens
        self._tokens = expected_tokens
        self._ticket = ticket
        self._logprobs_each = logprobs_each
        self._is_whole = False
        self._held = 0
        self._reserve(unread_tokens=0)

    def hold_whole(self) -> None:
        """Notes that the answer is not streamed, so that it holds all of its logprobs."""
        self._is_whole = True
        self._reserve(unread_tokens=0)

    def update(self, tokens: int, unread_tokens: int) -> None:
        """Takes the tokens so far, and those whose logprobs the reader has not had.

        It is due after every STEP_TOKENS tokens. A full gateway fails no running answer that has
        no logprobs, since the context keeps such an answer small.
        """
        self._tokens = max(self._tokens, min(self._most_tokens, tokens + STEP_TOKENS))
        try:
            self._reserve(unread_tokens)
        except RequestError as error:
            if self._logprobs_each or error.reason != ErrorDetail.REASON_OVERLOADED:
                raise

    def _reserve(self, unread_tokens: int) -> None:
        size = self._tokens * TOKEN_BYTES
        if self._is_whole:
            size += self._tokens * self._logprobs_each * ENTRY_BYTES
            advice = "lower n, max_tokens or the number of logprobs, or stream the answer"
        else:
            size += unread_tokens * self._logprobs_each * PACKED_ENTRY_BYTES
            advice = "lower n, max_tokens or the number of logprobs"
        if size != self._held:
            reserve_answer(self._ticket, size, advice, held=self._held)
            self._held = size
