"""Runs a request's choices, and hands their output to the API as it comes or all at once."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from triptych.protos.internal import lm_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline.answer_memory import STEP_TOKENS, AnswerMemory
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import Generation, GenerationJob, Pipeline
from triptych.services.gateway.request.errors import RequestError, unexpected

FINISHED = attrgetter("finished")
HAS_DELTA = attrgetter("has_delta")
# The event loop handles the logprobs of about this many tokens before other requests get a turn.
PIECE_TOKENS = 64

# Writes a returned prompt, from its index and the message with its outputs.
PromptWriter = Callable[[int, lm_pb2.Tokens], Awaitable[api.ReturnedPrompt]]


class ResponseStream:
    """A request's response. It generates from construction until `close`, at any reader's pace."""

    def __init__(
        self,
        pipeline: Pipeline,
        ctx: RequestContext,
        jobs: Sequence[GenerationJob],
        outputs: Sequence[OutputProcessor],
        media: Sequence[api.MediaInfo] = (),
        resume_token: Callable[[], bytes] = bytes,
        memory: AnswerMemory | None = None,
        write_prompt: PromptWriter | None = None,
    ) -> None:
        """There is a job for each prompt, and each has an equal run of the outputs. Those of a
        resumed stream have tokens already, and may have finished."""
        self.resume_token = resume_token
        self.id = ctx.timeline.request_id
        self._pipeline = pipeline
        self._ctx = ctx
        self._jobs = jobs
        self._outputs = outputs
        self._media = media
        self._choices = len(outputs) // len(jobs)
        self.usage = ctx.result.usage  # The usage grows as the request runs.
        self._has_output = asyncio.Event()
        self._ended = asyncio.Event()
        self._error: RequestError | None = None
        self._tasks: set[asyncio.Task[object]] = set()
        self._memory = memory
        self._next_update = STEP_TOKENS  # The completion tokens at which `memory` is updated.
        self._write_prompt = write_prompt
        self._prompts_in_writing: set[asyncio.Task[object]] = set()
        # Logprobs and returned prompts can make a delta large, so it is then taken in pieces.
        self._is_bulky = outputs[0].has_logprobs or write_prompt is not None
        self._next_choice = 0  # The choice at which the last delta was cut short.
        self._starting = asyncio.Lock()
        self.delivered = False  # This is set once the reader has had the last delta.
        ctx.result.max_tokens += sum(output.max_tokens for output in outputs)
        for index, job in enumerate(jobs):
            self.usage.prompt_tokens += len(job.prompt.tokens)
            if job.first_pass:
                units = [unit for item in job.prompt.items for unit in item.units]
                self.usage.media_units += len(units)
                ctx.result.media_rows += sum(unit.rows for unit in units)
            choices = range(index * self._choices, (index + 1) * self._choices)
            unfinished = [choice for choice in choices if not outputs[choice].finished]
            if unfinished:
                self._start_choice(unfinished[0], iter(unfinished[1:]))
        if not self._tasks:
            self._notify(())

    def _start_choice(self, index: int, later: Iterable[int] = ()) -> None:
        prompt, choice = divmod(index, self._choices)
        job = self._jobs[prompt]
        if choice:
            params = replace(job.sampling_params, choice=job.sampling_params.choice + choice)
            job = replace(job, sampling_params=params, leads=False)
        elif self._write_prompt:
            job = replace(job, on_prefill=partial(self._on_prefill, prompt))
        generation = Generation(
            pipeline=self._pipeline,
            ctx=self._ctx,
            job=job,
            output=self._outputs[index],
            spawn=self._spawn,
            on_tokens=partial(self._notify, later),
        )
        self._spawn(self._run_in_turn(generation) if index else generation.run())

    async def _run_in_turn(self, generation: Generation) -> None:
        """Starts one choice in each pass of the event loop, since each hashes its whole prompt."""
        async with self._starting:
            await asyncio.sleep(0)
        await generation.run()

    def _on_prefill(self, prompt: int, message: lm_pb2.Tokens) -> None:
        self._prompts_in_writing.add(self._spawn(self._return_prompt(prompt, message)))

    async def _return_prompt(self, prompt: int, message: lm_pb2.Tokens) -> None:
        assert self._write_prompt
        returned = await self._write_prompt(prompt, message)
        for output in self._outputs[prompt * self._choices : (prompt + 1) * self._choices]:
            output.return_prompt(returned)
            await asyncio.sleep(0)

    def _notify(self, later: Iterable[int]) -> None:
        # A prompt's later choices wait for its first token, and so find it in the prefix cache.
        for index in later:
            self._start_choice(index)
        self._has_output.set()
        if all(map(FINISHED, self._outputs)):
            self._ended.set()
        elif self.usage.completion_tokens >= self._next_update:
            self._update_memory()

    def _update_memory(self) -> None:
        tokens = self.usage.completion_tokens
        self._next_update = tokens + STEP_TOKENS
        if not self._memory:
            return
        unread = sum(len(output.packed_logprobs) for output in self._outputs)
        try:
            self._memory.update(tokens, unread)
        except RequestError as error:
            self._fail(error)

    async def next_delta(self) -> api.GenerateResponse:
        """Waits for output, and returns what is new. Raises RequestError.

        If there are many logprobs, some choices are left for the next call.
        """
        while True:
            await self._has_output.wait()
            delta = await self._take_delta(PIECE_TOKENS)
            # Tokens that come while a delta is being taken join it, and leave the next one empty.
            if delta.choices or self.delivered:
                return delta

    async def whole(self) -> api.GenerateResponse:
        """Waits for the whole answer. Raises RequestError, at once if that could not be held."""
        if self._memory:
            self._memory.hold_whole()
        await self._ended.wait()
        return await self._take_delta(math.inf)

    async def finished(self) -> None:
        """Waits for the end, for a caller that reads no answer. Raises RequestError."""
        await self._ended.wait()
        if self._error:
            raise self._error

    async def _take_delta(self, most_scored_tokens: float) -> api.GenerateResponse:
        self._has_output.clear()
        if self._error:
            raise self._error
        delta = api.GenerateResponse(request_id=self.id)
        if self._is_bulky:
            await self._take_in_pieces(delta, most_scored_tokens)
        else:
            for index, output in enumerate(self._outputs):
                if output.has_delta:
                    output.take_delta(delta.choices.add(index=index))
        if self._ended.is_set() and not any(map(HAS_DELTA, self._outputs)):
            self.delivered = True
            self.usage.reasoning_tokens = sum(output.reasoning_tokens for output in self._outputs)
            delta.usage.CopyFrom(self.usage)
            delta.media.extend(self._media)
            delta.stages.extend(self._ctx.timeline.stages())
        return delta

    async def _take_in_pieces(self, delta: api.GenerateResponse, most_scored_tokens: float) -> None:
        first = self._next_choice
        self._next_choice = 0
        scored_tokens = 0
        for index, output in enumerate(self._outputs[first:], first):
            if not output.has_delta:
                continue
            if scored_tokens >= most_scored_tokens:
                self._next_choice = index
                break
            await self._prepare_delta(output)
            choice = output.take_delta(delta.choices.add(index=index))
            scored_tokens += len(choice.logprobs) + len(choice.prompt.token_ids)
        if any(map(HAS_DELTA, self._outputs)):
            self._has_output.set()

    async def _prepare_delta(self, output: OutputProcessor) -> None:
        """Returns once an output has its prompt, and few logprobs left to unpack."""
        await asyncio.sleep(0)
        while self._prompts_in_writing or len(output.packed_logprobs) > PIECE_TOKENS:
            if self._prompts_in_writing:
                await asyncio.wait(self._prompts_in_writing)
            output.unpack_logprobs(PIECE_TOKENS)
            await asyncio.sleep(0)
        if self._error:
            raise self._error

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        self._prompts_in_writing.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RequestError):
            self._fail(error)
        elif error:
            self._fail(unexpected(error, self.id))

    def _fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self.close()
        self._has_output.set()
        self._ended.set()
