"""A gateway's means of answering with one model. During an upgrade it has two."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial

from triptych.connectors.channels import Transport
from triptych.connectors.ec import EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.models.bert import Bert
from triptych.runners.models.family import Family, Generator, Task
from triptych.runners.models.whisper import Whisper
from triptych.services.directory import Directory
from triptych.services.gateway.adapters import Adapters
from triptych.services.gateway.chat import Chat
from triptych.services.gateway.embedder import Embedder
from triptych.services.gateway.encodings import Encodings
from triptych.services.gateway.errors import invalid
from triptych.services.gateway.generation import Backend
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peers import Peers
from triptych.services.gateway.sampling import default_sampling
from triptych.services.gateway.speech.transcriber import Speech
from triptych.services.identity import Namer, compatibility_id, model_identity
from triptych.services.settings import Settings


class ServedModel:
    """Built on any thread, and from `start` onwards used on one event loop.

    It has `chat`, `speech` or `embedder`, by its tasks.
    """

    def __init__(
        self,
        settings: Settings,
        family: Family,
        ec: EcConnector,
        directory: Directory,
        metrics: Metrics,
        transport: Transport,
    ) -> None:
        self.has_encoder, self.has_lm = family.encoding is not None, isinstance(family, Generator)
        model_id = compatibility_id(family, settings.precision)
        self.peers = Peers(directory, model_id, settings.replica_wait_seconds, transport)
        self.encodings = Encodings(self.peers, ec, metrics, stores=self.has_lm)
        self.adapters = Adapters(family, settings, directory.shelf)
        self.namer = partial(Namer, model_identity(family, settings.precision))
        self.requests = 0
        self._closing = contextlib.AsyncExitStack()
        self._closing.callback(self.adapters.close)
        self._info = info = api.ModelInfo(
            name=settings.served_model_name or settings.model,
            architecture=family.checkpoint.config["model_type"],
            tasks=family.tasks,
            modalities=["text", *(family.vision.markers if family.vision else ())],
            media_options=family.vision.options if family.vision else (),
            precision=settings.precision,
            default_sampling=default_sampling(
                family.checkpoint.read_json("generation_config.json")
            ),
        )
        backend = Backend(self.peers, self.encodings, metrics, asyncio.Lock())
        if isinstance(family, Generator):
            info.vocabulary_size = family.decoder.vocabulary
        if isinstance(family, Whisper):
            info.modalities[:] = ["audio"]
            self.speech = Speech(family, settings.limits, info, backend)
        elif isinstance(family, Generator):
            self.chat = Chat(family, settings, info, backend)
            self._closing.push_async_callback(self.chat.close)
        elif isinstance(family, Bert):
            self.embedder = Embedder(family, info, self.encodings)

    def start(self) -> None:
        for loop in (self.peers.follow_directory(), self.encodings.dispatcher.run()):
            self._closing.callback(asyncio.create_task(loop).cancel)

    def info(self) -> api.ModelInfo:
        """Without the adapters, which take a look-up."""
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
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def close(self) -> None:
        await self._closing.aclose()
