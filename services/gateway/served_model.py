"""One version of a model that a gateway serves. During an upgrade it has two."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from functools import partial

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.interface.task import Task
from triptych.runners.models.bert.family import CrossEncoder
from triptych.runners.models.pooling.family import Embedder, PoolingFamily
from triptych.runners.models.whisper.family import Whisper
from triptych.services.config.settings import Settings
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.pipeline.adapters import LoraRegistry
from triptych.services.gateway.pipeline.embeddings import EncodeCoordinator
from triptych.services.gateway.pipeline.generation import Pipeline
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.sampling import default_sampling
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.gateway.tasks.embed import EmbedTask
from triptych.services.gateway.tasks.generate import GenerateTask
from triptych.services.gateway.tasks.rerank import RerankTask
from triptych.services.gateway.tasks.transcribe import TranscribeTask
from triptych.services.runtime.directory import ClusterDirectory
from triptych.services.runtime.identity import MmHasher, compatibility_id, model_identity

log = logging.getLogger(__name__)


class ServedModel:
    """The tasks, adapters and replicas of one model version.

    It may be built on any thread, and from `start` onwards is used on one event loop. It has one
    of the attributes `chat`, `speech`, `embedder` and `reranker`, according to the model's tasks.
    """

    def __init__(
        self,
        settings: Settings,
        family: ModelFamily,
        ec: EcConnector,
        directory: ClusterDirectory,
        metrics: Metrics,
        channel_config: ChannelConfig,
        key: str,
    ) -> None:
        self.settings = settings
        self.has_encoder = family.encoder_spec is not None
        self.tier = family.tier
        log.info("This %s runs in the %s tier.", family.model_type, family.tier)
        self.has_lm = isinstance(family, DecoderFamily)
        model_id, wait = compatibility_id(family, settings.precision), settings.replica_wait_seconds
        self.peers = PeerRegistry(directory, model_id, wait, channel_config, key)
        self.coordinator = EncodeCoordinator(self.peers, ec, metrics, stores=self.has_lm)
        self.adapters = LoraRegistry(family, settings, directory.cluster_store, self.peers, key)
        self.mm_hasher = partial(MmHasher, model_identity(family, settings.precision))
        self.requests = 0
        self._idle = asyncio.Event()  # Set while `requests` is 0.
        self._idle.set()
        self._closing = contextlib.AsyncExitStack()
        self._closing.callback(self.adapters.close)
        generation_config = family.checkpoint.read_json("generation_config.json")
        self._info = info = api.ModelInfo(
            name=settings.name,
            architecture=family.model_type,
            tasks=family.tasks,
            modalities=["text", *(family.processor.markers if family.processor else ())],
            media_options=family.processor.options if family.processor else (),
            precision=settings.precision,
            default_sampling=default_sampling(generation_config),
        )
        pipeline = Pipeline(self.peers, self.coordinator, metrics, settings.local_prefill_tokens)
        if isinstance(family, DecoderFamily):
            info.vocabulary_size = family.decoder.vocab_size
        elif isinstance(family, PoolingFamily):
            info.vocabulary_size = family.config["vocab_size"]
            info.context_length = family.texts.max_length
        if isinstance(family, Whisper):
            info.modalities[:] = ["audio"]
            self.speech = TranscribeTask(family, settings.limits, info, pipeline)
        elif isinstance(family, DecoderFamily):
            self.chat = GenerateTask(family, settings, info, pipeline)
            self._closing.push_async_callback(self.chat.close)
        elif isinstance(family, Embedder):
            self.embedder = EmbedTask(family, info, self.coordinator)
        elif isinstance(family, CrossEncoder):
            self.reranker = RerankTask(family, self.coordinator)

    def start(self) -> None:
        for loop in (self.peers.follow_directory(), self.coordinator.dispatcher.run()):
            self._closing.callback(asyncio.create_task(loop).cancel)

    def info(self) -> api.ModelInfo:
        """Describes the model without its adapters, which need a look-up in the cluster store."""
        self._info.context_length = self.peers.context_length() or self._info.context_length
        return self._info

    async def full_info(self) -> api.ModelInfo:
        info = api.ModelInfo(adapters=await self.adapters.names())
        info.MergeFrom(self.info())
        return info

    def check_task(self, task: Task) -> None:
        if task not in (tasks := self._info.tasks):
            cause = f"{self._info.name} lacks the task {task}; it has {' and '.join(tasks)}"
            raise invalid("model", cause)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Counts a request as running on this model, which keeps an upgrade from closing it."""
        self.requests += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.requests -= 1
            if not self.requests:
                self._idle.set()

    async def close_when_idle(self) -> None:
        await self._idle.wait()
        await self.close()

    async def close(self) -> None:
        await self._closing.aclose()
