"""The encoder service: decodes files, batches units across requests, and offers embeddings."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import grpc
from torch import Tensor

from triptych.connectors import codec
from triptych.connectors.ec.outbox import EmbeddingOutbox
from triptych.connectors.transports.interface import TransportError
from triptych.protos.internal import encoder_pb2, encoder_pb2_grpc
from triptych.protos.v1.admin_pb2 import EncoderLoad
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.interface.media import MediaProcessor, UnitData
from triptych.services.encoder.decoder import DecodedPage, FileDecoder
from triptych.services.encoder.decoding_threads import DecodingThreads
from triptych.services.encoder.held_units import HeldUnits, Holding
from triptych.services.encoder.recordings import SpooledRecording
from triptych.services.encoder.times import EncoderTimes
from triptych.services.lm_protocol.wire import read_share
from triptych.services.media.decode_job import DecodeJob
from triptych.services.media.errors import MediaError
from triptych.services.runtime.adapter_cache import AdapterCache
from triptych.services.runtime.fairness import FairQueue
from triptych.services.runtime.measurements import Measurements
from triptych.services.runtime.server import GrpcContext, accept_call, service_names
from triptych.services.runtime.service import Service, StallClock, exit_fatally

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoded:
    embedding: Tensor
    started: float
    seconds: float


@dataclass(frozen=True)
class QueuedUnit:
    unit: UnitData
    patches: int
    adapter: object
    result: asyncio.Future[Encoded]


class EncoderService(encoder_pb2_grpc.EncoderServicer, Service):
    def __init__(
        self,
        runner: EncoderRunner,
        processor: MediaProcessor | None,
        threads: int,
        units: HeldUnits,
        outbox: EmbeddingOutbox,
        compatibility_id: str,
        adapters: AdapterCache,
        on_accelerator: bool,
    ) -> None:
        """`processor` is for a chat's files, and `threads` decode those or recordings."""
        self.runner = runner
        self._adapters = adapters
        adapters.loaders["encoder"] = runner
        self._decoding_threads = DecodingThreads(threads)
        self._decoder = FileDecoder(processor, self._decoding_threads) if processor else None
        self._units = units
        self.outbox = outbox
        self._compatibility_id = compatibility_id
        # Gateways bound this queue: each sends an encoder two batches and one unit at most.
        self._queue: FairQueue[QueuedUnit] = FairQueue()
        self._arrival = asyncio.Event()
        self._thread = ThreadPoolExecutor(runner.depth, "encoder")
        self._calls = 0
        self._files = 0
        self._clocks = [StallClock(runner.kernels.progress) for _ in range(runner.depth)]
        self.times = EncoderTimes(runner.measure(), on_accelerator)

    async def start(self, server: grpc.aio.Server) -> list[str]:
        self._batchers = [asyncio.create_task(self._run_batches(clock)) for clock in self._clocks]
        encoder_pb2_grpc.add_EncoderServicer_to_server(self, server)
        encoder_pb2_grpc.add_EmbeddingsServicer_to_server(self.outbox, server)
        return service_names(encoder_pb2)

    def load(self) -> EncoderLoad:
        return EncoderLoad(
            files_pending=self._files,
            unit_bytes=self._units.bytes,
            units_pending=self._calls,
            units_encoded=self.times.units,
            unit_seconds=self.times.unit_seconds,
            busy_seconds=self.times.busy_seconds(),
            batch_units=self.runner.typical_batch_units,
            threads=self.runner.kernels.threads,
        )

    def measure(self, into: Measurements) -> None:
        into.encoder_steps = self.times.steps.samples()
        into.batch_units = self.runner.typical_batch_units

    def step_seconds(self) -> float:
        return max(clock.seconds for clock in self._clocks)

    def busy(self) -> bool:
        return bool(self._calls or self._files or self._units.bytes)

    async def close(self) -> None:
        for batcher in self._batchers:
            batcher.cancel()
        self._decoding_threads.close()
        await asyncio.to_thread(self._thread.shutdown)

    async def Decode(  # type: ignore[override]
        self, request: encoder_pb2.DecodeRequest, context: GrpcContext
    ) -> None:
        await accept_call(context, request.compatibility_id, self._compatibility_id)
        assert self._decoder
        job = DecodeJob.model_validate_json(request.job)
        with self._units.holding() as holding:
            pages = self._decoder.pages(request.file, job, read_share(request.share))
            async with self._decoding(context, encoder_pb2.DecodedPage), contextlib.aclosing(pages):
                async for page in pages:
                    work_seconds = page.seconds / self._decoding_threads.count
                    self.times.add_decoding(work_seconds)
                    reply = self._hold(page, holding)
                    reply.work_seconds = work_seconds
                    self._units.shrink_to(job.limits.buffered_mb * 2**20)
                    await context.write(reply)
                holding.is_complete = True
            if holding.is_complete:
                await holding.evicted.wait()

    async def ReadRecording(  # type: ignore[override]
        self, request: encoder_pb2.RecordingRequest, context: GrpcContext
    ) -> None:
        await accept_call(context, request.compatibility_id, self._compatibility_id)
        recording = SpooledRecording(request)
        reply = encoder_pb2.RecordingWindow
        windows = recording.windows(self._decoding_threads)
        async with self._decoding(context, reply), contextlib.aclosing(windows):
            async for samples in windows:
                await context.write(reply(samples=samples))
            work_seconds = recording.seconds / self._decoding_threads.count
            self.times.add_decoding(work_seconds)
            await context.write(reply(seconds=work_seconds))

    @contextlib.asynccontextmanager
    async def _decoding(
        self,
        context: GrpcContext,
        reply: type[encoder_pb2.DecodedPage | encoder_pb2.RecordingWindow],
    ) -> AsyncIterator[None]:
        """Counts a file as pending during the block, and reports its failure to the gateway."""
        self._files += 1
        try:
            yield
        except MediaError as error:
            await context.write(reply(error=str(error)))
        except Exception as error:
            log.exception("A file failed.")
            await context.abort(grpc.StatusCode.DATA_LOSS, f"decoding failed: {error!r}")
        finally:
            self._files -= 1

    def _hold(self, page: DecodedPage, holding: Holding) -> encoder_pb2.DecodedPage:
        facts = page.facts
        reply = encoder_pb2.DecodedPage(
            width=facts.width,
            height=facts.height,
            frames=facts.frames,
            memory=self._units.offer,
            seconds=page.seconds,
        )
        for digest, unit in page.units:
            reply.units.add(digest=digest, shape=unit.shape, offset=self._units.add(holding, unit))
        return reply

    async def Encode(  # type: ignore[override]
        self, request: encoder_pb2.EncodeRequest, context: GrpcContext
    ) -> None:
        await accept_call(context, request.compatibility_id, self._compatibility_id)
        arrived = time.monotonic()
        self._calls += 1
        try:
            encoded = await self._encode(request, context)
            reply = encoder_pb2.EncodeReply(
                queue_seconds=encoded.started - arrived, encode_seconds=encoded.seconds
            )
            if request.direct:
                encode = partial(codec.encode, request.mm_hash, encoded.embedding)
                reply.entry = await asyncio.to_thread(encode)
                await context.write(reply)
            else:
                stored = self.outbox.add(request.mm_hash, encoded.embedding)
                await context.write(reply)
                await asyncio.shield(stored)
        finally:
            self._calls -= 1

    async def _encode(self, request: encoder_pb2.EncodeRequest, context: GrpcContext) -> Encoded:
        if self.runner.refusal:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, self.runner.refusal)
        try:
            unit = await self._units.get(request.unit)
            patches = self.runner.patches(unit)
        except TransportError as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if self._adapters.lacks(request.adapter):
            await context.abort(grpc.StatusCode.NOT_FOUND, "it lacks the adapter")
        result: asyncio.Future[Encoded] = asyncio.get_running_loop().create_future()
        try:
            with self._adapters.using(request.adapter) as adapter:
                self._enqueue(QueuedUnit(unit, patches, adapter, result), request)
                return await result
        except Exception as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, f"encoding failed: {error!r}")

    def _enqueue(self, queued: QueuedUnit, request: encoder_pb2.EncodeRequest) -> None:
        """Ranks the unit by its request's size, which includes the units still at the gateway."""
        ticket = self._queue.push(queued, read_share(request.share), queued.patches)
        account = ticket.account
        size = queued.patches * (1 + request.later_units)
        self._queue.order.expect(account, max(0.0, size - account.pending))
        self._arrival.set()

    async def _next_batch(self) -> list[QueuedUnit]:
        """Waits for the first queued units that fit the patch budget and share one adapter."""
        batch: list[QueuedUnit] = []
        budget = self.runner.budget
        while self._queue or not batch:
            if not self._queue:
                self._arrival.clear()
                await self._arrival.wait()
                continue
            ticket = self._queue.first()
            queued = ticket.item
            if queued.result.cancelled():
                self._queue.cancel(ticket)
            elif not batch or (queued.patches <= budget and queued.adapter is batch[0].adapter):
                batch.append(self._queue.take(ticket))
                budget -= queued.patches
            else:
                break
        return batch

    async def _run_batches(self, clock: StallClock) -> None:
        while True:
            batch = await self._next_batch()
            with clock:
                await self._run(batch)

    async def _run(self, batch: list[QueuedUnit]) -> None:
        started = time.monotonic()
        encode = partial(self.runner.encode, [queued.unit for queued in batch], batch[0].adapter)
        try:
            embeddings = await asyncio.get_running_loop().run_in_executor(self._thread, encode)
        except DeviceLostError:
            exit_fatally("encoder")
        except Exception as error:
            if len(batch) == 1:
                log.exception("A unit failed.")
                if not batch[0].result.cancelled():
                    batch[0].result.set_exception(error.with_traceback(None))
                return
        else:
            return self._deliver(batch, embeddings, started)
        for queued in batch:  # A bad unit, or one too large for the memory, must fail alone.
            await self._run([queued])

    def _deliver(self, batch: list[QueuedUnit], embeddings: list[Tensor], started: float) -> None:
        started = self.times.add_batch([len(embedding) for embedding in embeddings], started)
        seconds = (time.monotonic() - started) / len(batch)
        for queued, embedding in zip(batch, embeddings, strict=True):
            if not queued.result.cancelled():
                queued.result.set_result(Encoded(embedding, started, seconds))
