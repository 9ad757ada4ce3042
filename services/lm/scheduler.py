"""Decides which sequences run in each step, and how many tokens each gets."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import BLOCK_TOKENS, ModelOutput, Result, SampledToken
from triptych.runners.interface.scheduler_output import SchedulerOutput
from triptych.services.lm import events
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.speculation.drafters import Draft
from triptych.services.lm.speculation.speculator import MAX_SEQUENCES, Speculator

RANK = attrgetter("request.priority", "id")

Plan = dict[Sequence, int]  # How many tokens each sequence gets in a step.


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
        self._config = config
        self.cache = cache
        self._media = cache.encoder_cache
        self._speculator = speculator
        self._next = SchedulerOutput()  # It collects the changes until it is handed over.
        self._drafts: dict[Sequence, Draft] = {}  # Those of the last step that was scheduled.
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
        request = sequence.request
        encodes = request.items and not request.is_kv_consumer and request.max_local_prefill is None
        if encodes and (units := self.cache.missing_units(sequence)):
            self.outbox.append((sequence, events.EmbeddingsExpected(units)))

    def remove(self, sequence: Sequence, event: events.Event | None = None) -> None:
        """Frees a sequence that has finished, been cancelled or failed. May be called again."""
        if self.sequences.pop(sequence.id, None) is None:
            return
        self._release(sequence)
        if self._speculator:
            self._speculator.forget(sequence)
        if event:
            self.outbox.append((sequence, event))

    def finish_kv_transfer(self, sequence: Sequence, first_token: int) -> None:
        """Lets a sequence decode, now that its KV and first token have come from prefill."""
        self.cache.advance(sequence, len(sequence.tokens))
        sequence.tokens.append(first_token)
        self._next.new_tokens.append((sequence.id, first_token))

    def schedule(self) -> SchedulerOutput:
        """The next step. If it has no positions, nothing can run until a command arrives."""
        while True:
            # Before every step, so that requests which arrive together share their prefill.
            for sequence in self.running:
                if sequence.remaining > 1 and not sequence.waiting_for_remote_kv:
                    self.cache.reuse_prefix(sequence)
            self._request_embeddings()
            preemptions = self.preemptions
            self._admit()
            plan = self._plan()
            self._allocate(plan)
            self._plan_cross_attention(plan)
            if plan or preemptions == self.preemptions:
                break
        for sequence, count in plan.items():
            start = sequence.num_computed_tokens
            self._next.positions[sequence.id] = range(start, start + count)
            if sequence.request.is_kv_producer and self._may_hand_off_early(sequence):
                self._announce_pages(sequence, complete=False)
        self._next.embeddings = self._media.pinned_embeddings(plan)
        self._add_drafts()
        return self._hand_over()

    def schedule_ahead(self, in_flight: SchedulerOutput) -> SchedulerOutput | None:
        """Async scheduling: the step after one that is not yet committed, if that step is sure to
        decode the same sequences and needs nothing of the host.

        Only `commit` may have been called since `in_flight` was scheduled.
        """
        if self._next.finished_ids or not (
            in_flight.is_ahead or self._only_decodes_follow(in_flight)
        ):
            return None
        if self._speculator:
            sequences = list(map(self.sequences.__getitem__, in_flight.positions))
            if self._speculator.choose(sequences, len(sequences)):
                return None  # Drafts need the last token on the host.
        positions = self._next_positions(in_flight)
        if positions is None:
            return None
        self._next.positions = positions
        self._next.is_ahead = True
        return self._hand_over()

    def commit(self, scheduled: SchedulerOutput, output: ModelOutput) -> None:
        """Takes in a step's tokens and failures."""
        results = dict(output.items())
        new_tokens = self._next.new_tokens
        for sequence_id, positions in scheduled.positions.items():
            sequence = self.sequences.get(sequence_id)
            if sequence is None:  # It ended in the step before, after this one had begun.
                continue
            result = results.get(sequence_id)
            end = positions.stop
            # Nearly every token is in the midst of an answer and of a block. Those are handled in
            # line, since two calls for each would add a tenth to the host's work in a step.
            if (
                type(result) is SampledToken
                and end % BLOCK_TOKENS
                and sequence.prompt_length <= positions.start == end - 1
                and end + 1 < sequence.request.max_length
                and result.id not in sequence.request.stop_tokens
            ):
                sequence.tokens.append(result.id)
                sequence.num_computed_tokens = end
                sequence.mtp_draft = result.next_draft
                new_tokens.append((sequence_id, result.id))
                self.outbox.append((sequence, result))
            elif sequence_id in scheduled.cross_inputs and result is None:
                self._media.drop_first_unit(sequence)
            else:
                self._commit_result(sequence, positions, result)

    def _commit_result(self, sequence: Sequence, positions: range, result: Result | None) -> None:
        end = positions.stop
        if isinstance(result, list):
            end = self._accept_drafts(sequence, positions, result)
            result = result[-1]
        if isinstance(result, SampledToken):
            is_last = self._append(sequence, result)
            self.cache.advance(sequence, end)
            if is_last:
                self.remove(sequence)
            elif sequence.request.is_kv_producer:
                self.running.remove(sequence)
                self._announce_pages(sequence, complete=True)
        elif result is not None:
            by_grammar = isinstance(result, GrammarError)
            self.remove(sequence, events.SequenceFailed(str(result), by_grammar))
        elif end < len(sequence.tokens):  # Otherwise a step ahead has failed, and is repeated.
            self.cache.advance(sequence, end)

    def _hand_over(self) -> SchedulerOutput:
        scheduled = self._next
        self._next = SchedulerOutput()
        self.cache.report(scheduled)
        return scheduled

    def _append(self, sequence: Sequence, token: SampledToken) -> bool:
        """Adds a token to a sequence's answer, and returns whether it ends that."""
        tokens = sequence.tokens
        is_first = len(tokens) == sequence.prompt_length
        tokens.append(token.id)
        sequence.mtp_draft = token.next_draft
        request = sequence.request
        is_last = len(tokens) >= request.max_length or token.id in request.stop_tokens
        self._next.new_tokens.append((sequence.id, token.id))
        event = events.NewToken(token, is_first, is_last) if is_first or is_last else token
        self.outbox.append((sequence, event))
        return is_last

    def _accept_drafts(
        self, sequence: Sequence, positions: range, drawn: list[SampledToken]
    ) -> int:
        """Appends all but the last of the drawn tokens. Returns how many tokens have KV."""
        accepted = drawn[:-1]
        rejected = len(positions) - len(drawn)
        verified = events.DraftVerified(self._drafts[sequence].drafter, len(accepted), rejected)
        self.outbox.append((sequence, verified))
        for token in accepted:
            self._append(sequence, token)
        return self.cache.settle_drafts(sequence, positions.stop - rejected, rejected)

    def _may_hand_off_early(self, sequence: Sequence) -> bool:
        """Whether decode may read the blocks of earlier steps while prefill computes. It waits for
        all of a prompt's embeddings, so that it holds no blocks while encoders work."""
        reaches_decode = sequence.length + 1 < sequence.request.max_length
        return reaches_decode and not self._media.is_awaited_by(sequence)

    def _announce_pages(self, sequence: Sequence, complete: bool) -> None:
        pages = [page for _, page in self.cache.handoff_pages(sequence, only_computed=not complete)]
        self.outbox.append((sequence, events.PagesComputed(pages, complete)))

    def _continuing(self, scheduled: SchedulerOutput) -> list[Sequence]:
        """The sequences that sample in a step, and need only that token to decode in the next."""
        sequences = map(self.sequences.__getitem__, scheduled.positions)
        return [
            sequence
            for sequence, positions in zip(sequences, scheduled.positions.values(), strict=True)
            if positions.stop == len(sequence.tokens)
            and not (sequence.request.is_kv_producer or sequence.wants_prompt_outputs)
        ]

    def _only_decodes_follow(self, scheduled: SchedulerOutput) -> bool:
        others = (sequence for sequence in self.running if sequence.id not in scheduled.positions)
        if any(map(self._media.ready_tokens, others)):
            return False
        return len(self._continuing(scheduled)) == len(scheduled.positions)

    def _next_positions(self, scheduled: SchedulerOutput) -> dict[int, range] | None:
        """Each sequence's position after a step, with a block for it. None if one cannot go on."""
        sequences = self.sequences
        positions = {}
        for sequence_id, last in scheduled.positions.items():
            start = last.stop
            end = start + 1
            if end >= sequences[sequence_id].request.max_length:
                return None
            if not start % BLOCK_TOKENS:  # Stops fall due, and blocks run out, only here.
                must_stop = self.cache.next_stop(sequences[sequence_id], start - 1) == start
                if must_stop or not self.cache.allocate(sequences[sequence_id], end):
                    return None
            positions[sequence_id] = range(start, end)
        return positions

    def _add_drafts(self) -> None:
        """Drafts take only the blocks that the step has left over, and so preempt nobody."""
        if not self._speculator or self.decoding > MAX_SEQUENCES:
            return
        scheduled = self._next
        continuing = self._continuing(scheduled)
        rows = sum(map(len, scheduled.positions.values()))
        self._drafts = self._speculator.choose([s for s in continuing if s.is_decoding], rows)
        for sequence, draft in self._drafts.items():
            if count := self.cache.allocate_drafts(sequence, len(draft.tokens)):
                start = sequence.num_computed_tokens
                scheduled.drafts[sequence.id] = draft.tokens[:count]
                scheduled.positions[sequence.id] = range(start, start + 1 + count)
        scheduled.mtp_ids = [s.id for s in self._speculator.wanting_mtp_drafts(continuing, rows)]

    def _admit(self) -> None:
        """Admits a sequence if all of its tokens fit beside all those of the running ones.

        Text may also count on the blocks of those that wait for media. Sequences with media may
        not, or they would take turns at evicting each other.
        """
        turned_away: Sequence | None = None  # The first with media that had to wait.
        for sequence in list(self.waiting):
            if turned_away and sequence.request.priority > turned_away.request.priority:
                return
            fits = self._make_room(sequence)
            if not fits and not self._fits_on_loan(sequence):
                return
            if sequence.request.items and (turned_away or not fits):
                turned_away = turned_away or sequence
            else:
                self._start(sequence)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts less urgent sequences until this one fits, and returns whether it does."""
        while not (self._has_seat() and self.cache.fits(sequence, self.running)):
            last = next(self._preemptible(), None)
            if last is None or last.request.priority <= sequence.request.priority:
                return False
            self._preempt(last)
        return True

    def _fits_on_loan(self, sequence: Sequence) -> bool:
        if sequence.request.is_kv_consumer:  # It needs its blocks at once.
            return False
        stalled = self._media.stalled(self.running)
        lenders = [s for s in stalled if s.request.priority >= sequence.request.priority]
        return (
            bool(lenders) and self._has_seat() and self.cache.fits(sequence, self.running, lenders)
        )

    def _has_seat(self) -> bool:
        active = len(self.running) - len(self._media.stalled(self.running))
        return active < self._config.max_sequences

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=RANK)
        self.cache.admit(sequence)
        self._next.new_requests[sequence.id] = sequence.to_new_request()
        max_prefill = sequence.request.max_local_prefill
        if sequence.request.is_kv_consumer:
            cached = self.cache.handoff_pages(sequence, only_computed=True)
            targets = self.cache.handoff_pages(sequence)
            self.outbox.append((sequence, events.PagesReserved(targets, len(cached))))
        elif max_prefill is not None and (
            sequence.remaining > max_prefill or self._media.has_unread_units(sequence)
        ):
            self.remove(sequence, events.PrefillRefused())
        elif sequence.request.items:
            self._request_embeddings()

    def _request_embeddings(self) -> None:
        for sequence, units in self._media.pin_ahead(self.running):
            self.outbox.append((sequence, events.EmbeddingsNeeded(units)))

    def _plan(self) -> Plan:
        plan: Plan = {}
        prefills: Plan = {}  # The most that each could take.
        in_progress: set[bytes] = set()
        for sequence in self.running:
            if sequence.is_decoding:
                plan[sequence] = 1
            elif runnable := self._media.ready_tokens(sequence):
                block_hash = sequence.next_block_hash
                # A block that an older sequence is computing will be cached after this step.
                if block_hash in in_progress:
                    continue
                if block_hash:
                    in_progress.add(block_hash)
                start = sequence.num_computed_tokens
                share = plan if sequence.remaining == 1 else prefills
                share[sequence] = min(runnable, self.cache.next_stop(sequence, start) - start)
            if len(plan) + len(prefills) == self._config.max_sequences:
                break
        waiting = sum(s.remaining for s in self.waiting if not s.request.is_kv_consumer)
        self.decoding = len(plan)
        self.queued_tokens = sum(prefills.values()) + waiting
        if prefills:
            self._share_budget(plan, prefills)
            self._keep_units_whole(plan, prefills)
        return plan

    def _share_budget(self, plan: Plan, prefills: Plan) -> None:
        """Half of the budget goes to the shortest prompts, so that a long one holds nobody up, and
        the rest to the oldest, so that it is not starved."""
        budget = self._config.prefill_tokens
        if plan:
            beside_decodes = self._config.prefill_tokens_beside_decodes
            budget = min(budget, max(beside_decodes, self.quick_prefill_tokens, len(plan)))
        spent = 0
        shortest_first = sorted(prefills, key=attrgetter("request.priority", "remaining"))
        for order, limit in ((shortest_first, budget // 2), (list(prefills), budget)):
            for sequence in order:
                if tokens := min(prefills[sequence] - plan.get(sequence, 0), limit - spent):
                    plan[sequence] = plan.get(sequence, 0) + tokens
                    spent += tokens

    def _keep_units_whole(self, plan: Plan, prefills: Iterable[Sequence]) -> None:
        """Moves each chunk's end out of any bidirectional unit. The first such chunk grows, even
        beyond the budget, and the others shrink."""
        grown = False
        for sequence in filter(plan.__contains__, prefills):
            start = sequence.num_computed_tokens
            if unit := self._media.unit_split_at(sequence, start + plan[sequence]):
                plan[sequence] = (unit.start if grown else unit.end) - start
                grown = True
                if plan[sequence] <= 0:
                    del plan[sequence]

    def _allocate(self, plan: Plan) -> None:
        """Gets blocks for the plan, by preempting sequences until they suffice."""
        for sequence in sorted(plan, key=RANK):
            end = sequence.num_computed_tokens + plan.get(sequence, 0)
            while sequence in plan and not self.cache.allocate(sequence, end):
                victim = self._victim(sequence)
                plan.pop(victim, None)
                self._preempt(victim)

    def _plan_cross_attention(self, plan: Plan) -> None:
        """One unit a step becomes cross-attention KV. A cached prefix never stands in for that."""
        if found := self._media.next_cross_input(self.running):
            sequence, index = found
            plan[sequence] = 0
            self._next.cross_inputs[sequence.id] = index

    def _preemptible(self) -> Iterator[Sequence]:
        """Last first. One that waits for remote KV is left out: a transport is writing to it."""
        return (s for s in reversed(self.running) if not s.waiting_for_remote_kv)

    def _victim(self, needy: Sequence) -> Sequence:
        holders = [s for s in self._preemptible() if s is needy or self.cache.holds_blocks(s)]
        last = (s for s in holders if s.request.priority == holders[0].request.priority)
        return next(filter(self._media.is_awaited_by, last), holders[0])

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        request = sequence.request
        if request.is_kv_consumer or request.max_local_prefill is not None:
            self.remove(sequence, events.SequenceLost("preempted"))
            return
        self._release(sequence)
        sequence.preempted = True
        if request.is_kv_producer:
            self.outbox.append((sequence, events.Preempted()))
        bisect.insort(self.waiting, sequence, key=RANK)

    def _release(self, sequence: Sequence) -> None:
        """Takes a sequence out of its queue, the caches and the runner."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.cache.free(sequence)
        self._next.new_requests.pop(sequence.id, None)
        self._next.finished_ids.append(sequence.id)
