"""Runs a request's choices, and hands their output to the API as it comes or all at once."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import Generation, GenerationJob, Pipeline
from triptych.services.gateway.request.errors import RequestError, unexpected

FINISHED = attrgetter("finished")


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
        self.delivered = False  # This is set once the reader has had the last delta.
        ctx.result.max_tokens += sum(output.max_tokens for output in outputs)
        for index, job in enumerate(jobs):
            self.usage.prompt_tokens += len(job.prompt.tokens)
            if job.first_pass:
                units = [unit for item in job.prompt.items for unit in item.units]
                self.usage.media_units += len(units)
                ctx.result.media_rows += sum(unit.rows for unit in units)
            choices = range(index * self._choices, (index + 1) * self._choices)
            if unfinished := [choice for choice in choices if not outputs[choice].finished]:
                self._start_choice(unfinished[0], iter(unfinished[1:]))
        if not self._tasks:
            self._notify(())

    def _start_choice(self, index: int, later: Iterable[int] = ()) -> None:
        prompt, choice = divmod(index, self._choices)
        job = self._jobs[prompt]
        if choice:
            params = replace(job.sampling_params, choice=job.sampling_params.choice + choice)
            job = replace(job, sampling_params=params, leads=False)
        generation = Generation(
            pipeline=self._pipeline,
            ctx=self._ctx,
            job=job,
            output=self._outputs[index],
            spawn=self._spawn,
            on_tokens=partial(self._notify, later),
        )
        self._spawn(generation.run())

    def _notify(self, later: Iterable[int]) -> None:
        # A prompt's later choices wait for its first token, and so find it in the prefix cache.
        for index in later:
            self._start_choice(index)
        self._has_output.set()
        if all(map(FINISHED, self._outputs)):
            self._ended.set()

    async def next_delta(self) -> api.GenerateResponse:
        """Waits for output, and returns all that is new. Raises RequestError."""
        await self._has_output.wait()
        self._has_output.clear()
        if self._error:
            raise self._error
        delta = api.GenerateResponse(request_id=self.id)
        for index, output in enumerate(self._outputs):
            if output.has_delta:
                output.take_delta(delta.choices.add(index=index))
        if self._ended.is_set():
            self.delivered = True
            self.usage.reasoning_tokens = sum(output.reasoning_tokens for output in self._outputs)
            delta.usage.CopyFrom(self.usage)
            delta.media.extend(self._media)
            delta.stages.extend(self._ctx.timeline.stages())
        return delta

    async def whole(self) -> api.GenerateResponse:
        await self._ended.wait()
        return await self.next_delta()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is None:
            return
        if not isinstance(error, RequestError):
            error = unexpected(error, self.id)
        self._error = self._error or error
        self.close()
        self._has_output.set()
        self._ended.set()
