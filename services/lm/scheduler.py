"""Decides which sequences run in each step, and how many tokens each gets."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    ModelOutput,
    SampledToken,
    ScheduledSequence,
)
from triptych.services.lm import events
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.decode_run import DecodeRun
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.speculation.drafters import Draft
from triptych.services.lm.speculation.speculator import MAX_SEQUENCES, Speculator

RANK = attrgetter("priority", "id")


@dataclass(frozen=True)
class SchedulerConfig:
    max_sequences: int
    prefill_tokens: int
    # Decoding streams pause for the whole step, so prefill chunks are smaller beside them.
    prefill_tokens_beside_decodes: int


class Scheduler:
    """Sequences rank by priority and then by age. The last is preempted when blocks run out.

    One that waits for media takes no part in steps, and is the first of its priority to go.
    """

    def __init__(
        self, config: SchedulerConfig, cache: CacheManager, speculator: Speculator | None = None
    ) -> None:
        self._config, self.cache, self.speculator = config, cache, speculator
        self._drafts: dict[Sequence, Draft] = {}  # Those of the last step that was scheduled.
        self._decode_run: DecodeRun | None = None
        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # Both by rank.
        self.running: list[Sequence] = []
        self.outbox: list[tuple[Sequence, events.Event]] = []  # For the engine to take.
        self.preemptions = 0
        # The engine has timed this much prefill as brief, so it may run beside decodes too.
        self.quick_prefill_tokens = 0
        # As of the last step. Tokens that wait for an encoder are not counted as queued.
        self.decoding = self.queued_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        bisect.insort(self.waiting, sequence, key=RANK)
        encodes = (
            sequence.units and not sequence.is_kv_consumer and sequence.max_local_prefill is None
        )
        if encodes and (units := self.cache.missing_units(sequence)):
            self.outbox.append((sequence, events.EmbeddingsExpected(units)))

    def remove(self, sequence: Sequence, event: events.Event | None = None) -> None:
        """Frees a sequence that has finished, been cancelled or failed. May be called again."""
        if self.sequences.pop(sequence.id, None) is None:
            return
        self._decode_run = None
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.cache.free(sequence)
        if self.speculator:
            self.speculator.forget(sequence)
        if event:
            self.outbox.append((sequence, event))

    def finish_kv_transfer(self, sequence: Sequence, first_token: int) -> None:
        """Lets a sequence decode, now that its KV and first token have come from prefill."""
        self.cache.advance(sequence, len(sequence.tokens))
        sequence.tokens.append(first_token)
        sequence.waiting_for_remote_kv = False

    def schedule(self) -> list[ScheduledSequence]:
        """The next step's work. If there is none, nothing can run until a command arrives."""
        while True:
            # Before every step, so that requests which arrive together share their prefill.
            for sequence in self.running:
                if sequence.remaining > 1 and not sequence.waiting_for_remote_kv:
                    self.cache.reuse_prefix(sequence)
            self._request_embeddings()
            preemptions = self.preemptions
            self._admit()
            scheduled = self._allocate(self._plan()) + self._schedule_cross_attention()
            if scheduled or preemptions == self.preemptions:
                self._announce_pages(scheduled)
                self._add_drafts(scheduled)
                return scheduled

    def schedule_ahead(self, in_flight: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Async scheduling: the step after one that is not yet committed, if that step is sure to
        decode the same sequences and needs nothing of the host.

        Only `commit` may come between two calls for consecutive steps. A step that this returned
        is not valid after the call that follows its commit.
        """
        run = self._decode_run
        if run is None or run.latest is not in_flight:
            run = self._start_decode_run(in_flight)
        self._decode_run = None
        if run is None or run.steps_left < 1:
            return []
        if self.speculator and self.speculator.choose(run.sequences, len(in_flight)):
            return []  # Drafts need the last token on the host.
        # Snapshots fall due, and blocks run out, only at a block's end.
        for sequence, end in run.at_block_ends():
            if self.cache.states.is_snapshot_due(sequence, end):
                return []
            if not self.cache.allocate(sequence, end + 1):
                return []
        self._decode_run = run
        return run.next_step()

    def _start_decode_run(self, step: list[ScheduledSequence]) -> DecodeRun | None:
        own = [self.sequences[s.sequence_id] for s in step if s.sequence_id in self.sequences]
        if not own or len(own) < len(step) or any(sequence.is_kv_producer for sequence in own):
            return None
        if any(not scheduled.sampling_params or scheduled.prompt_outputs for scheduled in step):
            return None
        others = set(self.running).difference(own)
        if any(map(self._runnable, others)):
            return None
        return DecodeRun(own, step)

    def commit(self, step: list[ScheduledSequence], output: ModelOutput) -> None:
        """Takes in a step's tokens and failures."""
        results, commit_decode = dict(output.items()), self.cache.commit_decode
        for scheduled in step:
            sequence = self.sequences.get(scheduled.sequence_id)
            result = results.get(scheduled.sequence_id)
            if sequence is None:  # It ended in the step before, after this one had begun.
                continue
            if type(result) is SampledToken and len(scheduled.tokens) == 1:
                # Nearly every token is in the midst of an answer, where there is little to do.
                tokens, token = sequence.tokens, result.id
                in_midst = sequence.prompt_length < len(tokens) < sequence.max_length - 1
                if in_midst and token not in sequence.stop_tokens and not sequence.is_kv_producer:
                    tokens.append(token)
                    sequence.mtp_draft = result.next_draft
                    self.outbox.append((sequence, events.NewToken(result, False, False, None)))
                    commit_decode(sequence, scheduled)
                    continue
            if isinstance(result, Exception):
                self.remove(
                    sequence, events.SequenceFailed(str(result), isinstance(result, GrammarError))
                )
            elif result is None:
                self.cache.commit(sequence, scheduled)
            else:
                self._take_tokens(
                    sequence, scheduled, result if isinstance(result, list) else [result]
                )

    def _take_tokens(
        self, sequence: Sequence, scheduled: ScheduledSequence, tokens: list[SampledToken]
    ) -> None:
        rejected = scheduled.drafts + 1 - len(tokens)
        if scheduled.drafts:
            drafter = self._drafts[sequence].drafter
            self.outbox.append((sequence, events.DraftVerified(drafter, len(tokens) - 1, rejected)))
        for token in tokens:
            sequence.tokens.append(token.id)
            first, last = len(sequence.tokens) == sequence.prompt_length + 1, sequence.finished
            self.outbox.append(
                (sequence, events.NewToken(token, first, last, sequence.prompt_outputs))
            )
        sequence.prompt_outputs, sequence.mtp_draft = None, token.next_draft
        self.cache.commit(sequence, scheduled, rejected)
        if last:
            self.remove(sequence)
        elif sequence.is_kv_producer:
            self.running.remove(sequence)
            pages = [page for _, page in self.cache.handoff_pages(sequence)]
            self.outbox.append((sequence, events.PagesComputed(pages, complete=True)))

    def _add_drafts(self, step: list[ScheduledSequence]) -> None:
        """Drafts take only the blocks that the step has left over, and so preempt nobody."""
        if not self.speculator or self.decoding > MAX_SEQUENCES:
            return
        sampling = {self.sequences[each.sequence_id]: each for each in step if each.sampling_params}
        going_on = [s for s in sampling if not s.is_kv_producer and not s.prompt_outputs]
        rows = sum(len(scheduled.tokens) for scheduled in step)
        self._drafts = self.speculator.choose([s for s in going_on if s.is_decoding], rows)
        for sequence, draft in self._drafts.items():
            scheduled = sampling[sequence]
            scheduled.drafts = self.cache.allocate_drafts(sequence, len(draft.tokens))
            scheduled.tokens = [*scheduled.tokens, *draft.tokens[: scheduled.drafts]]
        for sequence in self.speculator.wanting_mtp_drafts(going_on, rows):
            sampling[sequence].wants_draft = True

    def _admit(self) -> None:
        """Admits a sequence if all of its tokens fit beside all those of the running ones.

        Text may also count on the blocks of those that wait for media. Sequences with media may
        not, or they would take turns at evicting each other.
        """
        turned_away: Sequence | None = None  # The first with media that had to wait.
        for sequence in list(self.waiting):
            if turned_away and sequence.priority > turned_away.priority:
                return
            fits, fits_on_loan = self._fits(sequence)
            while (
                not fits
                and (last := next(self._preemptible(), None))
                and last.priority > sequence.priority
            ):
                self._preempt(last)
                fits, fits_on_loan = self._fits(sequence)
            if not fits_on_loan:
                return
            if sequence.items and (turned_away or not fits):
                turned_away = turned_away or sequence
            else:
                self._start(sequence)

    def _fits(self, sequence: Sequence) -> tuple[bool, bool]:
        """Whether a sequence fits without the blocks of those that wait for media, and with."""
        stalled = [s for s in self.running if self._lacks_media(s)]
        if len(self.running) - len(stalled) >= self._config.max_sequences:
            return False, False
        lenders = [s for s in stalled if s.priority >= sequence.priority]
        return self.cache.fits(sequence, self.running, lenders)

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=RANK)
        self.cache.admit(sequence)
        if sequence.is_kv_consumer:
            cached = self.cache.handoff_pages(
                sequence, sequence.num_computed_tokens // BLOCK_TOKENS
            )
            targets = self.cache.handoff_pages(sequence)
            self.outbox.append((sequence, events.PagesReserved(targets, len(cached))))
        elif (most := sequence.max_local_prefill) is not None:
            if sequence.remaining > most or sequence.unpinned:
                self.remove(sequence, events.PrefillRefused())
        elif sequence.unpinned:
            self._request_embeddings()

    def _announce_pages(self, step: list[ScheduledSequence]) -> None:
        """Lets decode read the blocks of earlier steps while this one computes. It waits until all
        of a prompt's embeddings are here, so that decode holds no blocks while encoders work."""
        for scheduled in step:
            sequence = self.sequences[scheduled.sequence_id]
            hands_off = sequence.is_kv_producer and sequence.length + 1 < sequence.max_length
            if hands_off and not self._lacks_media(sequence):
                computed = self.cache.handoff_pages(sequence, scheduled.start // BLOCK_TOKENS)
                pages = [page for _, page in computed]
                self.outbox.append((sequence, events.PagesComputed(pages, complete=False)))

    def _request_embeddings(self) -> None:
        for sequence, units in self.cache.encoder_cache.pin_ahead(self.running):
            self.outbox.append((sequence, events.EmbeddingsNeeded(units)))

    def _runnable(self, sequence: Sequence) -> int:
        """How many of a sequence's tokens could be computed now."""
        return (
            0 if sequence.waiting_for_remote_kv else self.cache.encoder_cache.ready_tokens(sequence)
        )

    def _lacks_media(self, sequence: Sequence) -> bool:
        unread = (sequence.pinned or sequence.unpinned) and not sequence.waiting_for_remote_kv
        return bool(unread) and self._runnable(sequence) < sequence.remaining

    def _plan(self) -> dict[Sequence, int]:
        """How many tokens each sequence gets in this step."""
        plan: dict[Sequence, int] = {}
        prefills: dict[Sequence, int] = {}
        in_progress: set[bytes] = set()
        for sequence in self.running:
            if sequence.is_decoding:
                plan[sequence] = 1
            else:
                runnable, block_hash = self._runnable(sequence), sequence.next_block_hash
                # A block that an older sequence is computing will be cached after this step.
                if not runnable or block_hash in in_progress:
                    continue
                if block_hash:
                    in_progress.add(block_hash)
                runnable = self.cache.states.until_snapshot(sequence, runnable)
                (plan if sequence.remaining == 1 else prefills)[sequence] = runnable
            if len(plan) + len(prefills) == self._config.max_sequences:
                break

        waiting = sum(s.remaining for s in self.waiting if not s.is_kv_consumer)
        self.decoding, self.queued_tokens = len(plan), sum(prefills.values()) + waiting
        budget, spent = self._config.prefill_tokens, 0
        if plan:
            beside = self._config.prefill_tokens_beside_decodes, self.quick_prefill_tokens
            budget = min(budget, max(*beside, len(plan)))
        # Half goes to the shortest, so that a long prompt holds nobody up, and the rest to the
        # oldest, so that it is not starved.
        shortest_first = sorted(prefills, key=attrgetter("priority", "remaining"))
        for order, limit in ((shortest_first, budget // 2), (list(prefills), budget)):
            for sequence in order:
                if tokens := min(prefills[sequence] - plan.get(sequence, 0), limit - spent):
                    plan[sequence] = plan.get(sequence, 0) + tokens
                    spent += tokens
        self._keep_units_whole(plan, prefills)
        return plan

    def _keep_units_whole(self, plan: dict[Sequence, int], prefills: Iterable[Sequence]) -> None:
        """Moves each chunk's end out of any bidirectional unit. The first such chunk grows, even
        beyond the budget, and the others shrink."""
        grown = False
        for sequence in prefills:
            start = sequence.num_computed_tokens
            if sequence in plan and (unit := sequence.unit_split_at(start + plan[sequence])):
                plan[sequence], grown = (unit.start if grown else unit.end) - start, True
                if plan[sequence] <= 0:
                    del plan[sequence]

    def _allocate(self, plan: dict[Sequence, int]) -> list[ScheduledSequence]:
        """Gets blocks for the plan, by preempting sequences until they suffice."""
        for sequence in sorted(plan, key=RANK):
            end = sequence.num_computed_tokens + plan.get(sequence, 0)
            while sequence in plan and not self.cache.allocate(sequence, end):
                victim = self._victim(sequence)
                plan.pop(victim, None)
                self._preempt(victim)
        return [sequence.to_scheduled(count) for sequence, count in plan.items()]

    def _schedule_cross_attention(self) -> list[ScheduledSequence]:
        """One unit a step becomes cross-attention KV. A cached prefix never stands in for that."""
        for sequence in self.running:
            if sequence.pinned and (
                inputs := self.cache.encoder_cache.next_cross_attention_input(sequence)
            ):
                return [sequence.to_scheduled(0, inputs)]
        return []

    def _preemptible(self) -> Iterator[Sequence]:
        """Last first. One that waits for remote KV is left out: a transport is writing to it."""
        return (s for s in reversed(self.running) if not s.waiting_for_remote_kv)

    def _victim(self, needy: Sequence) -> Sequence:
        holders = [s for s in self._preemptible() if s.all_blocks or s is needy]
        last = (s for s in holders if s.priority == holders[0].priority)
        return next(filter(self._lacks_media, last), holders[0])

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions, self._decode_run = self.preemptions + 1, None
        if sequence.is_kv_consumer or sequence.max_local_prefill is not None:
            self.remove(sequence, events.SequenceLost("preempted"))
            return
        self.running.remove(sequence)
        self.cache.free(sequence)
        sequence.preempted = True
        if sequence.is_kv_producer:
            self.outbox.append((sequence, events.Preempted()))
        bisect.insort(self.waiting, sequence, key=RANK)
