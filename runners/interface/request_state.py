"""A request's lasting state in a runner."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.ngram_ban import NgramBan
from triptych.runners.interface.request import PromptOutputs
from triptych.runners.interface.scheduler_output import NewRequest


class RequestState:
    """The runner's own copy of a request, from its admission until it finishes or is preempted."""

    def __init__(self, sequence_id: int, new: NewRequest) -> None:
        self.sequence_id = sequence_id
        self.history = list(new.tokens)  # Without drafts, or a token that is still being sampled.
        self.sampling_params = new.sampling_params
        self.items = new.items
        self.grammar_matcher = new.grammar_matcher
        self.ngram_ban = NgramBan.of(new.sampling_params)
        self.adapter = new.adapter
        self.tables: dict[KvKind, list[int]] = defaultdict(list)
        # Filled in chunk by chunk, and given away with the first token.
        self.prompt_outputs = (
            PromptOutputs(new.sampling_params) if new.wants_prompt_outputs else None
        )
        self.model_state: Any = None  # What the model's own code derives from the request.
        # The request's share of the latest step that had it, as in SchedulerOutput.
        self.start = 0
        self.end = 0

    @property
    def samples(self) -> bool:
        """Whether the step reaches the request's last token, and so samples the next."""
        return self.end >= len(self.history)

    @property
    def needs_logits(self) -> bool:
        """Like `samples`, but false for a request that pools, whose token is a mere stand-in."""
        return self.end >= len(self.history) and not self.sampling_params.pooling

    @property
    def is_ahead(self) -> bool:
        """For a step without drafts: whether it reads a token that is still being sampled."""
        return self.end > len(self.history)


Requests = Sequence[RequestState]
