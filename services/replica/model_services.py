"""Builds the services that run a model, and sizes the memory that embeddings pass through."""

import math
import platform
from collections.abc import Callable
from typing import Any

import torch

from triptych import __version__
from triptych.connectors.ec import EcConnector
from triptych.connectors.ec.device_heap import DeviceHeap
from triptych.connectors.ec.outbox import EmbeddingOutbox
from triptych.connectors.ec.reader import EmbeddingReader
from triptych.connectors.transports.heap import HostHeap
from triptych.connectors.transports.selection import Transports
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.runners.backends.interface import Kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.execution.page_pools import LocalPagePool
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.interface.request import Unit
from triptych.runners.loading.disk_cache import disk_cached
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Device, Engine, Pool, Role
from triptych.services.encoder.held_units import HeldUnits
from triptych.services.encoder.service import EncoderService
from triptych.services.lm.native_service import NativeLmService
from triptych.services.lm.service import LmService
from triptych.services.lm.tiers.tiers import TiersConfig
from triptych.services.media import workers
from triptych.services.replica import devices
from triptych.services.runtime.adapter_cache import AdapterCache
from triptych.services.runtime.identity import compatibility_id
from triptych.services.runtime.machine import usable_cores
from triptych.services.runtime.service import Service
from triptych.services.runtime.shared_cores import SharedCores
from triptych.services.vllm.arguments import engine_arguments
from triptych.services.vllm.messages import Launch
from triptych.services.vllm.service import VllmService
from triptych.services.vllm.shared_heap import SharedHeap

# The host memory for embeddings in transit. It is touched only as it is used, and an entry that
# finds no space goes by gRPC.
TRANSIT_BYTES = 1 << 30
DEVICE_HEAP_BYTES = 256 << 20  # Three 1080p pictures of an 8B model. More go through the host.


class ModelServices:
    """Opens a replica's runners, and fills in its status."""

    def __init__(
        self,
        settings: Settings,
        family: ModelFamily,
        pool: Pool,
        status: ReplicaStatus,
        ec: EcConnector,
        transports: Transports,
        adapters: AdapterCache,
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._status = status
        self._ec = ec
        self._transports = transports
        self._adapters = adapters
        self._family = family

    def build(self, join: Callable[[Kernels], TensorParallelGroup]) -> list[Service]:
        """`join` starts an LM's other ranks, if there are to be any."""
        settings = self._settings
        pool = self._pool
        status = self._status
        status.compatibility_id = compatibility_id(self._family, settings.precision)
        devices.check_pool(self._family, pool, settings.precision)
        status.kernels = devices.kernel_name(pool)
        lm = self._lm(join) if pool.role is not Role.ENCODER else None
        encoder = self._encoder() if pool.role is Role.ENCODER or pool.with_encoder else None
        if lm and encoder:
            lm.embeddings.own_outbox = encoder.outbox
        last_runner = [*self._adapters.loaders.values()][-1]
        self._adapters.max_bytes = devices.adapter_cache_bytes(settings, pool, last_runner)
        parts = {"encoder": encoder, "lm": lm}
        status.parts.extend(name for name, service in parts.items() if service)
        return [service for service in parts.values() if service]

    def _lm(self, join: Callable[[Kernels], TensorParallelGroup]) -> LmService:
        settings = self._settings
        pool = self._pool
        family = self._family
        assert isinstance(family, DecoderFamily)
        if pool.engine is Engine.VLLM:
            return self._vllm(family)
        runner = devices.open_lm(family, settings, pool, join)
        device_heap = self._device_heap(runner)
        row_values = math.prod(runner.embedding_shape(Unit(b"", 0, 1, rows=1)))
        row_bytes = row_values * devices.embedding_value_bytes(settings, pool)
        tokens = devices.encoder_cache_tokens(settings, pool, runner, row_bytes)
        # On a CPU, the cache's tensors stay in the heap, where they were read to.
        cache_bytes = 0 if device_heap else tokens * row_bytes
        heap = HostHeap(TRANSIT_BYTES + cache_bytes, self._transports)
        reader = EmbeddingReader(self._ec, self._transports, heap, device_heap)
        return NativeLmService(
            settings=settings,
            family=family,
            runner=runner,
            embeddings=reader,
            encoder_cache_tokens=tokens,
            replica=self._status,
            transports=self._transports,
            adapters=self._adapters,
            cores=self._shared_cores(),
            tiers=self._tiers(),
        )

    def _tiers(self) -> TiersConfig | None:
        settings = self._settings
        if self._pool.device is Device.NEURON:
            return None
        return TiersConfig(
            compatibility_id=self._status.compatibility_id,
            host_bytes=devices.host_kv_bytes(settings, self._pool),
            folder=settings.kv_folder,
            folder_bytes=int(settings.kv_folder_mb * 2**20),
        )

    def _vllm(self, family: DecoderFamily) -> VllmService:
        settings = self._settings
        pool = self._pool
        row_bytes = 4 * family.embedding_width  # A CPU's encoder gives float32.
        tokens = devices.encoder_cache_tokens(settings, pool, None, row_bytes)
        launch = Launch(
            arguments=engine_arguments(settings, pool, family, devices.vllm_memory(settings, pool)),
            device=pool.device,
            threads=devices.threads(settings, pool),
            encoder_cache_tokens=tokens,
        )
        # Twice the cache, since a full heap fails a request, and its free pages may be scattered.
        shared = SharedHeap(TRANSIT_BYTES + 2 * tokens * row_bytes, self._transports)
        reader = EmbeddingReader(self._ec, self._transports, shared.heap, None)
        return VllmService(settings, family, launch, shared, reader, self._status, self._adapters)

    def _encoder(self) -> EncoderService:
        settings = self._settings
        family = self._family
        runner = devices.open_encoder(family, settings, self._pool)
        heap = HostHeap(TRANSIT_BYTES, self._transports)
        outbox = EmbeddingOutbox(self._ec, heap, self._device_heap(runner))
        service = EncoderService(
            runner,
            family.processor,
            settings.threads or usable_cores(),
            HeldUnits(self._transports),
            outbox,
            self._status.compatibility_id,
            self._adapters,
            on_accelerator=self._pool.device is not Device.CPU,
            cores=self._shared_cores(),
            unit_seconds=self._unit_seconds(runner),
        )
        if family.processor or isinstance(family, DecoderFamily):  # Others take only text.
            workers.prestart()
        return service

    def _unit_seconds(self, runner: EncoderRunner) -> float:
        """Times one unit, which takes a CPU longer than loading the tower does. So a node does it
        once. On an accelerator and in transformers that run is also a warm-up, and is repeated."""
        if self._pool.device is not Device.CPU or self._family.tier == "transformers":
            return runner.measure()
        kernels = f"{runner.kernels.name} {runner.kernels.threads}"
        timed = f"{__version__} {self._status.compatibility_id} {kernels} {platform.node()}"
        return float(disk_cached(f"unit seconds {timed}", [], runner.measure))

    def _shared_cores(self) -> SharedCores:
        """Replicas compete for cores unless `threads` leaves room for two of them."""
        competes = 2 * devices.threads(self._settings, self._pool) > usable_cores()
        is_cpu = self._pool.device is Device.CPU
        return SharedCores(self._status.compatibility_id, applies=is_cpu and competes)

    def _device_heap(self, runner: Any) -> DeviceHeap | None:
        moves_embeddings = isinstance(self._family, DecoderFamily) and self._family.encoder_spec
        if self._pool.device is not Device.GPU or not moves_embeddings:
            return None
        staging = torch.empty(DEVICE_HEAP_BYTES, dtype=torch.uint8, device=runner.kernels.device)
        return DeviceHeap(LocalPagePool(staging), self._transports)
