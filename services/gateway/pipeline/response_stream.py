"""A request's choices, as its reader gets them."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import Generation, GenerationJob, Pipeline
from triptych.services.gateway.request.errors import RequestError, internal
from triptych.services.runtime.logs import fields

log = logging.getLogger(__name__)


class ResponseStream:
    """Runs in tasks of its own from construction until `close`, whatever its reader's pace."""

    def __init__(
        self,
        pipeline: Pipeline,
        ctx: RequestContext,
        job: GenerationJob,
        answers: Sequence[OutputProcessor],
        media: Sequence[api.MediaInfo] = (),
    ) -> None:
        self._ctx, self._media, timeline = ctx, media, ctx.timeline
        self.usage = ctx.result.usage  # So far.
        self.id, self._timeline, self._answers = timeline.request_id, timeline, answers
        self._pipeline, self._job = pipeline, job
        self.usage.prompt_tokens += len(job.prompt.tokens)
        self.usage.media_units += sum(len(item.units) for item in job.prompt.items)
        self._news, self._ended = asyncio.Event(), asyncio.Event()
        self._error: RequestError | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._begun = 0
        self.delivered = False  # The reader has had the last piece.
        self._begin_choice()

    def _begin_choice(self) -> None:
        job = replace(
            self._job, sampling_params=replace(self._job.sampling_params, choice=self._begun)
        )
        answer = self._answers[self._begun]
        self._begun += 1
        generation = Generation(self._pipeline, self._ctx, job, answer, self._spawn, self._heard)
        self._spawn(generation.run())

    def _heard(self) -> None:
        # The later choices wait for the first token, and so find the prompt in the prefix cache.
        while self._begun < len(self._answers):
            self._begin_choice()
        self._news.set()
        if all(answer.finished for answer in self._answers):
            self._ended.set()

    async def next_piece(self) -> api.GenerateResponse:
        """Waits for news, and returns all that is new. Raises RequestError."""
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        piece = api.GenerateResponse(request_id=self.id)
        for index, answer in enumerate(self._answers):
            if (choice := answer.take()).token_ids:
                choice.index = index
                piece.choices.append(choice)
        if self._ended.is_set():
            self.delivered = True
            piece.usage.CopyFrom(self.usage)
            piece.media.extend(self._media)
            piece.stages.extend(self._timeline.stages())
        return piece

    async def whole(self) -> api.GenerateResponse:
        await self._ended.wait()
        return await self.next_piece()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if not isinstance(error, RequestError):
            log.error("A request failed.", exc_info=error, extra=fields(request_id=self.id))
            error = internal(f"the gateway failed; its log has request {self.id}")
        self._error = self._error or error
        self.close()
        self._news.set()
        self._ended.set()
