"""A gateway's means of answering with one model. During an upgrade it has two."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace

from triptych.connectors.channels import Transport
from triptych.connectors.ec import EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.models.family import Family
from triptych.services.directory import Directory
from triptych.services.gateway.admission import Ticket
from triptych.services.gateway.answer import Answer
from triptych.services.gateway.encodings import Encodings
from triptych.services.gateway.errors import invalid, too_long
from triptych.services.gateway.generation import Backend, Job
from triptych.services.gateway.media import Media, MediaReader
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peers import Peers
from triptych.services.gateway.prompt import Prompt, PromptWriter
from triptych.services.gateway.reply import Reply
from triptych.services.gateway.timeline import Timeline
from triptych.services.gateway.validation import ChatRequest, default_sampling, validate
from triptych.services.gateway.vocabulary import Vocabulary
from triptych.services.identity import cache_salt, compatibility_id
from triptych.services.settings import Settings

# No real text averages more, so longer text is refused before it is tokenised.
MAX_CHARACTERS_PER_TOKEN = 64


class ServedModel:
    """Built on any thread, and from `start` onwards used on one event loop."""

    def __init__(
        self,
        settings: Settings,
        family: Family,
        ec: EcConnector,
        directory: Directory,
        metrics: Metrics,
        transport: Transport,
    ) -> None:
        self.has_media = family.vision is not None
        self._vocabulary = Vocabulary(family.checkpoint)
        self._prompts = PromptWriter(family, self._vocabulary)
        self._media = MediaReader(family, settings, metrics)
        model_id = compatibility_id(family, settings.precision)
        self.peers = Peers(directory, model_id, settings.replica_wait_seconds, transport)
        self.encodings = Encodings(self.peers, ec, metrics)
        self._backend = Backend(self.peers, self.encodings, metrics, asyncio.Lock())
        self.requests = 0

        config = family.checkpoint.config
        generation_config = family.checkpoint.read_json("generation_config.json")
        sources = (generation_config, config, config.get("text_config", {}))
        named = [c["eos_token_id"] for c in sources if c.get("eos_token_id") is not None]
        ends = named[0] if named else []
        self._end_tokens = frozenset(ends if isinstance(ends, list) else [ends])
        self._info = api.ModelInfo(
            name=settings.served_model_name or settings.model,
            architecture=config["model_type"],
            modalities=["text", "image"] if family.vision else ["text"],
            precision=settings.precision,
            vocabulary_size=family.decoder.vocabulary,
            default_sampling=default_sampling(generation_config),
        )

    def start(self) -> None:
        loops = (self.peers.follow_directory(), self.encodings.dispatcher.run())
        self._loops = [asyncio.create_task(loop) for loop in loops]

    def info(self) -> api.ModelInfo:
        self._info.context_length = self.peers.context_length() or self._info.context_length
        return self._info

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def _check(
        self, message: api.GenerateRequest, tenant: str
    ) -> tuple[ChatRequest, bytes, int]:
        """The valid request, its cache salt, and the context length that it must fit."""
        request, salt = validate(message, self._info), cache_salt(tenant, message.cache_salt)
        context = await self.peers.wait_for("prefill or decode", self.peers.context_length)
        return request, salt, context

    async def _prepare(
        self, request: ChatRequest, salt: bytes, context: int, ticket: Ticket
    ) -> tuple[Prompt, list[Media]]:
        if request.characters > context * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(
                f"{request.characters} characters cannot fit a context of {context} tokens"
            )
        if isinstance(request.raw, list):
            return Prompt(request.raw, ()), []
        if request.raw is not None:
            return await asyncio.to_thread(self._prompts.write_raw, request.raw), []
        media = await self._media.read(request.images, salt, context, ticket)
        cuts = [file.cut for file in media]
        return await asyncio.to_thread(
            self._prompts.write, request.turns, cuts, request.variables
        ), media

    async def tokenize(
        self, message: api.GenerateRequest, ticket: Ticket, tenant: str
    ) -> list[int]:
        request, salt, context = await self._check(message, tenant)
        return (await self._prepare(request, salt, context, ticket))[0].tokens

    async def begin(
        self, message: api.GenerateRequest, timeline: Timeline, ticket: Ticket, tenant: str
    ) -> Reply:
        request, salt, context = await self._check(message, tenant)
        prompt, media = await self._prepare(request, salt, context, ticket)
        length, room = len(prompt.tokens), context - len(prompt.tokens)
        if not length:
            raise invalid("messages", "the prompt is empty")
        # A default, unlike a request, is cut to fit.
        asked = message.sampling.max_tokens or request.min_tokens or 1
        if asked > room:
            raise too_long(
                f"a prompt of {length} tokens and an answer of {asked} exceed "
                f"the context length of {context}"
            )
        stop_tokens = request.stop_token_ids | (set() if request.ignore_eos else self._end_tokens)
        answers = [
            Answer(
                self._vocabulary,
                min(room, request.max_tokens or room),
                stop_tokens,
                request.stops,
                logprobs=request.draw.top_logprobs is not None,
                min_tokens=request.min_tokens,
                continues=request.raw is not None,
            )
            for _ in range(request.choices)
        ]
        timeline.add("prepare", timeline.gateway, timeline.arrived, length)
        barred = [token for token in stop_tokens if token < self._info.vocabulary_size]
        draw = replace(
            request.draw,
            answer_start=length,
            barred_tokens=barred,
            barred_until=length + request.min_tokens,
        )
        job = Job(prompt, media, draw, message.priority, salt)
        return Reply(self._backend, timeline, job, answers)

    async def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        await self._media.close()
