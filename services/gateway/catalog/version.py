"""One version of a model that a gateway serves. During an upgrade the model has two."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self, cast

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import STORE_URL, EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.models.pooling.family import PoolingFamily
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Role, State
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.pipeline.adapters import LoraAdapter, LoraRegistry
from triptych.services.gateway.pipeline.embeddings import EncodeCoordinator
from triptych.services.gateway.pipeline.generation import Pipeline
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.sampling import configured_sampling
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.gateway.tasks.registry import TASKS, Handler, TaskEntry
from triptych.services.runtime.directory import ClusterDirectory, WantedModel
from triptych.services.runtime.family import open_family
from triptych.services.runtime.identity import compatibility_id, model_identity

log = logging.getLogger(__name__)


class ModelVersion:
    """The task handlers, adapters and replicas of one version of a model.

    It may be built on any thread, and from `start` onwards is used on one event loop.
    """

    def __init__(
        self,
        wanted: WantedModel,
        node: str,
        *,
        key: str,
        metrics: Metrics,
        ec: EcConnector,
        directory: ClusterDirectory,
        channel_config: ChannelConfig,
    ) -> None:
        """Reads the checkpoint and the config's adapters. It blocks, and raises SetupError."""
        settings = wanted.settings
        self.settings = settings
        self._key = key
        self._directory = directory
        family = open_family(settings, wanted.weights)
        log.info("This %s runs in the %s tier.", family.model_type, family.tier)
        self.tier = family.tier
        self.has_encoder = family.encoder_spec is not None
        self._has_lm = isinstance(family, DecoderFamily)
        self.identity = model_identity(family, settings.precision)
        model_id = compatibility_id(family, settings.precision)
        self.peers = PeerRegistry(
            directory,
            model_id,
            settings.replica_wait_seconds,
            channel_config,
            model_key=key,
            prefix_cache=settings.prefix_cache,
        )
        self.coordinator = EncodeCoordinator(self.peers, ec, metrics, stores=self._has_lm)
        self.adapters = LoraRegistry(family, settings, directory.cluster_store, self.peers, key)
        self.requests = 0
        self._request_ended = asyncio.Event()
        self._closing = contextlib.AsyncExitStack()
        self._closing.callback(self.adapters.close)
        self._info = _describe(family, settings)
        pipeline = Pipeline(self.peers, self.coordinator, metrics, settings.local_prefill_tokens)
        kinds = {task.handler for task in TASKS if task.needs in family.tasks}
        self._handlers = {kind: kind(family, settings, self._info, pipeline) for kind in kinds}
        for handler in self._handlers.values():
            handler.open()
            self._closing.push_async_callback(handler.close)
        self.adapters.open(wanted.adapter_digests, node)

    def start(self) -> None:
        for loop in (self.peers.follow_directory(), self.coordinator.dispatcher.run()):
            self._closing.callback(asyncio.create_task(loop).cancel)

    def handler(self, task: TaskEntry[Handler, Any, Any]) -> Handler:
        """Returns this version's handler of a task. Raises RequestError if the model lacks it."""
        if task.needs not in self._info.tasks:
            tasks = " and ".join(self._info.tasks)
            raise invalid("model", f"{self._info.name} lacks the task {task.needs}; it has {tasks}")
        return cast(Handler, self._handlers[task.handler])

    async def find_adapter(self, name: str) -> LoraAdapter:
        """Returns the adapter that a request's `model` names, if any. Raises RequestError."""
        with self.in_use():
            return await self.adapters.find("" if name == self._key else name)

    def info(self) -> api.ModelInfo:
        """Describes the model without its adapters, which need a look-up in the cluster store."""
        self._info.context_length = self.peers.context_length() or self._info.context_length
        return self._info

    async def full_info(self) -> api.ModelInfo:
        info = api.ModelInfo(adapters=await self.adapters.names())
        info.MergeFrom(self.info())
        return info

    def ready(self) -> bool:
        """Whether each pool that the model needs has its minimum of ready replicas."""
        if self._has_lm and not self.peers.prefill_candidates():
            return False
        needs_store = self.settings.ec == STORE_URL and self._has_lm and self.has_encoder
        if self.has_encoder and not self._directory.pools:  # The peers are listed by address.
            roles = [Role.ENCODER, Role.STORE] if needs_store else [Role.ENCODER]
            return all(map(self.peers.ready, roles))
        counts = Counter(p.status.pool for p in self.peers.all() if p.status.state == State.READY)
        pools = self._directory.pools_of(self._key)
        pools += [pool for pool in self._directory.pools if needs_store and pool.role == Role.STORE]
        return all(counts[pool.name] >= pool.minimum for pool in pools)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[Self]:
        """Counts a request as running on this version, which keeps an upgrade from closing it."""
        self.requests += 1
        try:
            yield self
        finally:
            self.requests -= 1
            self._request_ended.set()

    async def close_when_idle(self) -> None:
        while self.requests:
            self._request_ended.clear()
            await self._request_ended.wait()
        await self.close()

    async def close(self) -> None:
        await self._closing.aclose()


def _describe(family: ModelFamily, settings: Settings) -> api.ModelInfo:
    """Fills in what the family says of itself. Each task's handler adds its own fields."""
    info = api.ModelInfo(
        name=settings.name,
        architecture=family.model_type,
        checkpoint_digest=family.checkpoint.digest,
        tasks=family.tasks,
        modalities=["text", *(family.processor.markers if family.processor else ())],
        media_options=family.processor.options if family.processor else (),
        precision=settings.precision,
        default_sampling=configured_sampling(
            family.checkpoint.read_json("generation_config.json"), settings.sampling
        ),
    )
    if isinstance(family, DecoderFamily):
        info.vocabulary_size = family.decoder.vocab_size
    elif isinstance(family, PoolingFamily):
        info.vocabulary_size = family.text_config["vocab_size"]
        info.context_length = family.texts.max_length
    return info
