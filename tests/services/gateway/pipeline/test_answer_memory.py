import contextlib

import pytest

from triptych.services.config.settings import Limits
from triptych.services.gateway.pipeline.answer_memory import STEP_TOKENS, AnswerMemory
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.errors import RequestError

CONTEXT = 1 << 17


def open_ended(ticket, logprobs_each):
    return AnswerMemory(ticket, STEP_TOKENS, most_tokens=CONTEXT, logprobs_each=logprobs_each)


def test_answers_of_unknown_length_run_at_full_concurrency():
    admission = AdmissionControl(Limits())
    with contextlib.ExitStack() as stack:
        for _ in range(admission.limits.requests):
            open_ended(stack.enter_context(admission.enter()), logprobs_each=21).hold_whole()
        assert admission.bytes > 512 << 20
    assert admission.bytes == 0


def test_a_whole_answer_counts_as_it_grows_and_a_stream_only_for_what_is_unread():
    with AdmissionControl(Limits()).enter() as ticket:
        memory = open_ended(ticket, logprobs_each=21)
        memory.update(100_000, unread_tokens=50_000)
        behind = ticket.bytes
        memory.update(100_000, unread_tokens=0)
        assert ticket.bytes < behind / 4
    with AdmissionControl(Limits()).enter() as ticket:
        memory = open_ended(ticket, logprobs_each=21)
        memory.hold_whole()
        with pytest.raises(RequestError, match="stream the answer"):
            memory.update(100_000, unread_tokens=100_000)


def test_a_full_gateway_fails_no_running_answer_without_logprobs():
    admission = AdmissionControl(Limits(buffered_mb=1))
    with admission.enter() as plain_ticket, admission.enter() as scored_ticket:
        plain = open_ended(plain_ticket, logprobs_each=0)
        scored = open_ended(scored_ticket, logprobs_each=1)
        plain.update(100_000, unread_tokens=0)
        with pytest.raises(RequestError, match="buffered_mb"):
            scored.update(100_000, unread_tokens=0)
