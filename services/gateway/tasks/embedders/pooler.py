"""What embedders and rerankers that are language models share: fitting and running prompts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from triptych.runners.interface.sampling import SamplingParams
from triptych.services.gateway.pipeline.answer_memory import TOKEN_BYTES, reserve_answer
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import GenerationJob, Pipeline
from triptych.services.gateway.pipeline.pooling import run_pooling_jobs
from triptych.services.gateway.prompt.builder import Page, Prompt
from triptych.services.gateway.prompt.framing import longest_first
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.validation import MediaPart
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.tokenizer.tokenizer import Tokenizer

# A text's tokens may differ a little within its prompt, so a cut is checked, and made again.
MAX_CUTS = 8

PromptWriter = Callable[..., Prompt]  # It takes one input, or a query and a document.


def pages_of(*inputs: EmbedInput) -> list[Page]:
    return [(page.plan, page.hashes) for given in inputs for page in given.pages]


@dataclass(frozen=True)
class LmPooler:
    tokenizer: Tokenizer
    pipeline: Pipeline

    async def longest_prompt(self, ctx: RequestContext) -> int:
        """One position of the context is for the token that ends a call."""
        with ctx.timeline.waiting("replica"):
            return await self.pipeline.peers.wait_for_context_length() - 1

    async def pool(
        self,
        inputs: Sequence[EmbedInput],
        groups: Sequence[Sequence[int]],
        write: PromptWriter,
        params: SamplingParams,
        truncate_tokens: int,
        ctx: RequestContext,
        bytes_a_token: int = 0,
    ) -> list[NDArray[np.float32]]:
        """Returns the head's output for each group, which lists the inputs of one prompt.

        No prompt runs until all have been found to fit. With no `truncate_tokens`, a long one is
        refused. `bytes_a_token` is the memory of an output that has a row for each token.
        """
        limit = await self.longest_prompt(ctx)
        token_bytes = TOKEN_BYTES + bytes_a_token
        most_tokens = ctx.ticket.limits.request_bytes // token_bytes

        @functools.cache
        def shortened(index: int) -> EmbedInput:
            return self._shorten(inputs[index], limit, truncate_tokens)

        def write_jobs() -> Iterator[GenerationJob]:
            tokens = 0
            for group in groups:
                own = list(map(shortened, group))
                prompt = self._fit(own, write, limit, truncate_tokens)
                files = [(page.hashes, page.units) for given in own for page in given.pages]
                yield GenerationJob(prompt, files, params)
                tokens += len(prompt.tokens)
                if tokens > most_tokens:  # The request will be refused.
                    return

        jobs = await self.pipeline.threads.collect(write_jobs(), ctx)
        tokens = sum(len(job.prompt.tokens) for job in jobs)
        reserve_answer(ctx.ticket, tokens * token_bytes, advice="send fewer inputs")
        ctx.timeline.end_preparation(tokens)
        return await run_pooling_jobs(jobs, self.tokenizer, self.pipeline, ctx)

    def _shorten(self, given: EmbedInput, limit: int, truncate_tokens: int) -> EmbedInput:
        """Cuts or refuses what can never fit, before any prompt repeats it."""
        if truncate_tokens:
            return self.cut(given, min(limit, truncate_tokens))
        if len(given.text) > limit * self.tokenizer.longest_token:
            raise too_long(f"{len(given.text)} characters", limit, given.field)
        return given

    def _fit(
        self, inputs: list[EmbedInput], write: PromptWriter, limit: int, truncate_tokens: int
    ) -> Prompt:
        """Only texts are cut, and of a pair the longer one. Files and the template stay whole."""
        kept = min(limit, truncate_tokens or limit)
        prompt = write(*inputs)
        for slack in range(MAX_CUTS if truncate_tokens else 0):
            excess = len(prompt.tokens) - kept
            if excess <= 0:
                break
            lengths = [self._count(given) for given in inputs]
            room = sum(lengths) - excess - slack
            if room < sum(map(bool, lengths)):
                break
            shares = longest_first(lengths[0], lengths[1], room) if len(inputs) == 2 else (room,)
            inputs = list(map(self.cut, inputs, shares))
            prompt = write(*inputs)
        length = len(prompt.tokens)
        if length > limit:
            raise too_long(f"{length} tokens", limit, inputs[-1].field, prompt_tokens=length)
        if length > kept:
            cause = f"{kept} tokens leave no room for text beside the template and the files"
            raise invalid("truncate_tokens", f"{cause} of {inputs[-1].field}")
        return prompt

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(self.tokenizer.escape(text))

    def _count(self, given: EmbedInput) -> int:
        parts = (part for message in given.conversation.messages for part in message.parts)
        return sum(len(self._encode(part)) for part in parts if isinstance(part, str))

    def cut(self, given: EmbedInput, most: int) -> EmbedInput:
        """Keeps an input's files, and the first `most` tokens of its texts."""

        def cut_part(part: str | MediaPart) -> str | MediaPart:
            nonlocal most
            if not isinstance(part, str):
                return part
            text = part[: most * self.tokenizer.longest_token]
            tokens = self._encode(text)
            if len(tokens) > most:  # The last token may end within a character.
                text = self.tokenizer.decode(tokens[:most]).rstrip("\N{REPLACEMENT CHARACTER}")
            most = max(0, most - len(tokens))
            return text

        messages = given.conversation.messages
        messages = [replace(each, parts=tuple(map(cut_part, each.parts))) for each in messages]
        return replace(given, conversation=replace(given.conversation, messages=messages))
