"""The encoder service: decodes files, batches units across requests, and offers embeddings."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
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
from triptych.services.encoder.tower_turns import TowerTurns
from triptych.services.lm_protocol.wire import read_share
from triptych.services.media.decode_job import DecodeJob
from triptych.services.media.errors import MediaError
from triptych.services.runtime.adapter_cache import AdapterCache
from triptych.services.runtime.fairness import LIVE_RECENT_SECONDS, FairQueue
from triptych.services.runtime.measurements import Measurements
from triptych.services.runtime.server import GrpcContext, accept_call, service_names
from triptych.services.runtime.service import Service, StallClock, exit_fatally
from triptych.services.runtime.shared_cores import SharedCores

log = logging.getLogger(__name__)

SMALL_ENTRY_BYTES = 64 << 10  # So many are copied in less time than a thread takes to wake.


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
    background: bool
    result: asyncio.Future[Encoded]


class Lane:
    """A queue of units, from which batches are taken."""

    def __init__(self) -> None:
        # Gateways bound it: each sends an encoder two batches and one unit of live work at most,
        # and two batches of background work.
        self.queue: FairQueue[QueuedUnit] = FairQueue()
        self.arrival = asyncio.Event()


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
        cores: SharedCores,
        unit_seconds: float,
    ) -> None:
        """`processor` is for a chat's files, and `threads` decode those or recordings.
        `unit_seconds` is the estimate of a unit's time until the first batch has run."""
        self.runner = runner
        self._adapters = adapters
        adapters.loaders["encoder"] = runner
        self._decoding_threads = DecodingThreads(threads)
        self._decoder = FileDecoder(processor, self._decoding_threads) if processor else None
        self._units = units
        self.outbox = outbox
        self._compatibility_id = compatibility_id
        self._cores = cores
        self._live_units = 0
        self._live_seen_at = -math.inf
        self._lane = Lane()
        self._background_lane = self._lane
        self._workers = [
            (self._lane, StallClock(runner.kernels.progress)) for _ in range(runner.depth)
        ]
        self._turns: TowerTurns | None = None
        if not on_accelerator:  # Background batches get a worker of their own, which can pause.
            self._turns = TowerTurns(runner, cores, lambda: self._live_units > 0)
            self._background_lane = Lane()
            self._workers.append((self._background_lane, StallClock(self._turns.progress)))
        self._threads = {
            lane: ThreadPoolExecutor(runner.depth, "encoder") for lane, _ in self._workers
        }
        self._calls = 0
        self._files = 0
        self.times = EncoderTimes(unit_seconds, on_accelerator)

    async def start(self, server: grpc.aio.Server) -> list[str]:
        self._batchers = [asyncio.create_task(self._run_batches(*each)) for each in self._workers]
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
            background_units=self.times.background_units,
            background_seconds=self.times.background_seconds(),
        )

    def measure(self, into: Measurements) -> None:
        into.encoder_steps = self.times.steps.samples()
        into.batch_units = self.runner.typical_batch_units

    def step_seconds(self) -> float:
        return max(clock.seconds for _, clock in self._workers)

    def busy(self) -> bool:
        return bool(self._calls or self._files or self._units.bytes)

    async def close(self) -> None:
        for batcher in self._batchers:
            batcher.cancel()
        self._decoding_threads.close()
        if self._turns:
            self._turns.is_closing = True
        for threads in self._threads.values():
            await asyncio.to_thread(threads.shutdown)
        self._cores.close()

    async def Decode(  # type: ignore[override]
        self, request: encoder_pb2.DecodeRequest, context: GrpcContext
    ) -> None:
        await accept_call(context, request.compatibility_id, self._compatibility_id)
        assert self._decoder
        job = DecodeJob.model_validate_json(request.job)
        with self._units.holding() as holding:
            pages = self._decoder.pages(request.file, job, read_share(request.share))
            background = request.share.background
            decoding = self._decoding(context, encoder_pb2.DecodedPage, background)
            async with decoding, contextlib.aclosing(pages):
                async for page in pages:
                    work_seconds = page.seconds / self._decoding_threads.count
                    self.times.add_decoding(work_seconds, background)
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
        async with (
            self._decoding(context, reply, request.share.background),
            contextlib.aclosing(windows),
        ):
            async for samples in windows:
                await context.write(reply(samples=samples))
            work_seconds = recording.seconds / self._decoding_threads.count
            self.times.add_decoding(work_seconds, request.share.background)
            await context.write(reply(seconds=work_seconds))

    @contextlib.asynccontextmanager
    async def _decoding(
        self,
        context: GrpcContext,
        reply: type[encoder_pb2.DecodedPage | encoder_pb2.RecordingWindow],
        background: bool,
    ) -> AsyncIterator[None]:
        """Counts a file as pending during the block, and reports its failure to the gateway."""
        self._files += 1
        # A recording is read only as fast as it is transcribed, so it does not claim the cores.
        claims_cores = not background and reply is encoder_pb2.DecodedPage
        try:
            with self._cores.for_live_work() if claims_cores else contextlib.nullcontext():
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
            text=page.text,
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
            with self.times.background_unit() if request.share.background else self._live_unit():
                encoded = await self._encode(request, context)
            reply = encoder_pb2.EncodeReply(
                queue_seconds=encoded.started - arrived, encode_seconds=encoded.seconds
            )
            if request.direct:
                encode = partial(codec.encode, request.mm_hash, encoded.embedding)
                is_small = encoded.embedding.nbytes <= SMALL_ENTRY_BYTES
                reply.entry = encode() if is_small else await asyncio.to_thread(encode)
                await context.write(reply)
            else:
                stored = self.outbox.add(request.mm_hash, encoded.embedding)
                await context.write(reply)
                await asyncio.shield(stored)
        finally:
            self._calls -= 1

    @contextlib.contextmanager
    def _live_unit(self) -> Iterator[None]:
        self._live_units += 1
        try:
            with self._cores.for_live_work():
                yield
        finally:
            self._live_units -= 1
            self._live_seen_at = time.monotonic()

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
                queued = QueuedUnit(unit, patches, adapter, request.share.background, result)
                self._enqueue(queued, request)
                return await result
        except Exception as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, f"encoding failed: {error!r}")

    def _enqueue(self, queued: QueuedUnit, request: encoder_pb2.EncodeRequest) -> None:
        """Ranks the unit by its request's size, which includes the units still at the gateway."""
        lane = self._background_lane if queued.background else self._lane
        ticket = lane.queue.push(queued, read_share(request.share), queued.patches)
        account = ticket.account
        size = queued.patches * (1 + request.later_units)
        lane.queue.order.expect(account, max(0.0, size - account.pending))
        lane.arrival.set()

    async def _next_batch(self, lane: Lane) -> list[QueuedUnit]:
        """Waits for the first queued units that fit the patch budget and may run together."""
        batch: list[QueuedUnit] = []
        budget = self.runner.budget
        while lane.queue or not batch:
            if not lane.queue:
                lane.arrival.clear()
                await lane.arrival.wait()
                continue
            ticket = lane.queue.first()
            queued = ticket.item
            if queued.result.cancelled():
                lane.queue.cancel(ticket)
            elif not batch or (queued.patches <= budget and self._may_join(queued, batch[0])):
                batch.append(lane.queue.take(ticket))
                budget -= queued.patches
            else:
                break
        return batch

    def _may_join(self, queued: QueuedUnit, first: QueuedUnit) -> bool:
        """No live unit waits for a background one in its batch. An accelerator cannot pause, so
        there background units go one at a time while live traffic is recent."""
        if queued.adapter is not first.adapter or queued.background != first.background:
            return False
        is_live_recent = time.monotonic() - self._live_seen_at < LIVE_RECENT_SECONDS
        return not (queued.background and is_live_recent and not self._turns)

    async def _run_batches(self, lane: Lane, clock: StallClock) -> None:
        while True:
            batch = await self._next_batch(lane)
            with clock:
                await self._run(batch, self._threads[lane])

    def _encode_batch(self, batch: list[QueuedUnit]) -> list[Tensor]:
        units = [queued.unit for queued in batch]
        if not self._turns:
            return self.runner.encode(units, batch[0].adapter)
        if batch[0].background:
            return self._turns.encode_background(units, batch[0].adapter)
        return self._turns.encode_live(units, batch[0].adapter)

    async def _run(self, batch: list[QueuedUnit], threads: ThreadPoolExecutor) -> None:
        started = time.monotonic()
        encode = partial(self._encode_batch, batch)
        try:
            embeddings = await asyncio.get_running_loop().run_in_executor(threads, encode)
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
            await self._run([queued], threads)

    def _deliver(self, batch: list[QueuedUnit], embeddings: list[Tensor], started: float) -> None:
        background = batch[0].background
        paused = self._turns.paused_seconds if self._turns and background else 0.0
        rows = [len(embedding) for embedding in embeddings]
        started = self.times.add_batch(rows, started, background, paused)
        seconds = (time.monotonic() - started) / len(batch)
        for queued, embedding in zip(batch, embeddings, strict=True):
            if not queued.result.cancelled():
                queued.result.set_result(Encoded(embedding, started, seconds))
