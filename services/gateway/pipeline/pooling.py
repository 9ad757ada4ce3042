"""Has LM replicas compute prompts, and return the head's output in place of an answer."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from triptych.protos.internal import lm_pb2
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import GenerationJob, Pipeline
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.runtime.tasks import discard
from triptych.services.tokenizer.tokenizer import Tokenizer

# So many of a request's prompts are on replicas at once. That keeps several replicas' steps full,
# and a request of thousands from lengthening the queues that each step looks through.
RUNNING_PROMPTS = 64


async def run_pooling_jobs(
    jobs: Sequence[GenerationJob], tokenizer: Tokenizer, pipeline: Pipeline, ctx: RequestContext
) -> list[NDArray[np.float32]]:
    """Returns each job's rows, end to end. A job is routed, and resumed, as any generation is."""
    # The first prompt to be computed must not release the files that later ones need.
    ctx = replace(ctx, until_prefill=contextlib.ExitStack())
    outputs: dict[int, NDArray[np.float32]] = {}
    waiting = enumerate(jobs)

    async def run_some() -> None:
        for index, job in waiting:
            prefill = lm_pb2.Tokens()
            output = OutputProcessor(tokenizer, 0, stop_tokens=(), stops=(), logprobs=False)
            job = replace(job, on_prefill=prefill.CopyFrom)
            with contextlib.closing(ResponseStream(pipeline, ctx, [job], [output])) as stream:
                await stream.finished()
            outputs[index] = np.frombuffer(prefill.pooled, np.float32)

    tasks = []
    try:
        for _ in jobs[:RUNNING_PROMPTS]:
            tasks.append(asyncio.create_task(run_some()))
            await asyncio.sleep(0)  # Each hashes its whole prompt as it starts.
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            discard(task)
    return [outputs[index] for index in range(len(jobs))]
