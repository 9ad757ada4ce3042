"""Scores with a language model: writes each pair as a prompt, and reads its last logits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.task import Task
from triptych.runners.models.pooling.config import read_prompts
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.prompt.builder import Prompt, PromptBuilder
from triptych.services.gateway.prompt.pair_template import NO_PAIR_TEMPLATE, find_pair_template
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.embedders.pooler import LmPooler, pages_of
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.gateway.tasks.scorers.interface import (
    Pair,
    ScoringRequest,
    refuse_instruction,
)
from triptych.services.tokenizer.tokenizer import Tokenizer


class LmScorer(TaskHandler[DecoderFamily]):
    """A score is the probability of "yes" against "no", or the sigmoid of a classifier's logit."""

    applies_sigmoid = True

    def open(self) -> None:
        family = self.family
        self._tokenizer = Tokenizer(family.checkpoint)
        self._template = find_pair_template(family, self._tokenizer, self.settings.chat_template)
        if not self._template:
            if Task.GENERATE not in family.tasks:
                raise SetupError(NO_PAIR_TEMPLATE)
            return  # It still chats.
        self._builder = PromptBuilder(family, self._tokenizer, self._template.source)
        self._pooler = LmPooler(self._tokenizer, self.pipeline)
        _, self._default_instruction = read_prompts(family.checkpoint)

    async def score(
        self,
        inputs: Sequence[EmbedInput],
        pairs: Sequence[Pair],
        request: ScoringRequest,
        ctx: RequestContext,
    ) -> NDArray[np.float32]:
        if not self._template:
            raise invalid("model", NO_PAIR_TEMPLATE)
        if not self._template.takes_instruction:
            refuse_instruction(request)
        limit = await self._pooler.longest_prompt(ctx)
        if len(request.instruction) > limit * self._tokenizer.longest_token:
            raise too_long(f"{len(request.instruction)} characters", limit, "instruction")
        if request.max_tokens_per_doc:
            documents = {document for _, document in pairs}
            cut = partial(self._pooler.cut, most=request.max_tokens_per_doc)
            shortened = (cut(own) if at in documents else own for at, own in enumerate(inputs))
            inputs = await self.pipeline.threads.collect(shortened, ctx)
        outputs = await self._pooler.pool(
            inputs=inputs,
            groups=pairs,
            write=partial(self._write, request.instruction or self._default_instruction),
            params=SamplingParams(pooling="last", pooled_token_ids=self.family.score_tokens),
            truncate_tokens=request.truncate_tokens,
            ctx=ctx,
        )
        logits = np.stack(outputs)
        return logits[:, 0] - logits[:, 1] if logits.shape[1] == 2 else logits[:, 0]

    def _write(self, instruction: str, query: EmbedInput, document: EmbedInput) -> Prompt:
        assert self._template
        [query_message] = query.conversation.messages
        [document_message] = document.conversation.messages
        text = self._template.render(instruction, query_message.parts, document_message.parts)
        files = [[page] for page in pages_of(query, document)]
        return self._builder.write_raw(
            text, add_special_tokens=False, parse_special=True, files=files
        )
