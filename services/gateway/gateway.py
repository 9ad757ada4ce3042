"""What a gateway does for its clients, whichever protocol they speak."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from triptych.connectors.ec import STORE_URL, EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1.admin_pb2 import ClusterStatus
from triptych.runners.models.family import Family
from triptych.services.gateway.answer import Answer
from triptych.services.gateway.encodings import Encodings
from triptych.services.gateway.errors import RequestError, invalid, too_long, unavailable
from triptych.services.gateway.generation import Backend, Generation
from triptych.services.gateway.media import Media, MediaReader
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peers import Peers
from triptych.services.gateway.prompt import PromptWriter
from triptych.services.gateway.timeline import Timeline
from triptych.services.gateway.validation import ChatRequest, default_sampling, validate
from triptych.services.gateway.vocabulary import Vocabulary
from triptych.services.replica import Replica
from triptych.services.settings import Settings
from triptych.services.topology import Directory, Pool, Role, State

# No real text averages more, so longer text is refused before it is tokenised.
MAX_CHARACTERS_PER_TOKEN = 64


class Gateway:
    def __init__(
        self,
        settings: Settings,
        family: Family,
        ec: EcConnector,
        directory: Directory,
        cluster: Sequence[Pool],
        replica: Replica,
    ) -> None:
        self._family, self._cluster, self._replica = family, cluster, replica
        self._needs_store = settings.ec_url == STORE_URL
        self._vocabulary = Vocabulary(family.checkpoint)
        self._prompts = PromptWriter(family, self._vocabulary)
        self._media = MediaReader(family, settings.precision, settings.media_hosts)
        own = replica.status()
        self._id = own.id
        self.peers = Peers(directory, own.compatibility_id, settings.replica_wait_seconds)
        self.metrics = Metrics()
        self.encodings = Encodings(self.peers, ec, self.metrics)
        self._backend = Backend(self.peers, self.encodings, self.metrics)
        self.requests = 0

        config = family.checkpoint.config
        generation_config = family.checkpoint.read_json("generation_config.json")
        sources = (generation_config, config, config.get("text_config", {}))
        named = [c["eos_token_id"] for c in sources if c.get("eos_token_id") is not None]
        ends = named[0] if named else []
        self._end_tokens = frozenset(ends if isinstance(ends, list) else [ends])
        self._info = api.ModelInfo(
            name=settings.served_name,
            architecture=config["model_type"],
            modalities=["text", "image"] if family.vision else ["text"],
            precision=settings.precision,
            default_sampling=default_sampling(generation_config),
        )

    def model_info(self) -> api.ModelInfo:
        self._info.context_length = self.peers.context_length() or self._info.context_length
        return self._info

    def check_model(self, name: str) -> None:
        if name not in ("", self._info.name):
            cause = f"{name[:200]!r} is not served here; {self._info.name!r} is"
            raise RequestError(api.ErrorDetail.REASON_MODEL_NOT_FOUND, cause, "model")

    def ready(self) -> bool:
        peers = self.peers
        counts = Counter(p.status.pool for p in peers.all() if p.status.state == State.READY)
        full = all(counts[p.name] >= p.replicas for p in self._cluster if p.role != Role.GATEWAY)
        stages = [Role.ENCODER, Role.STORE] if self._needs_store else [Role.ENCODER]
        media = not self._family.vision or all(map(peers.ready, stages))
        return full and media and bool(peers.prefillers()) and not self._replica.draining

    async def status(self) -> ClusterStatus:
        await asyncio.gather(*map(self.peers.poll, self.peers.all()))
        order = {role.value: index for index, role in enumerate(Role)}
        replicas = [self._replica.status(), *(peer.status for peer in self.peers.all())]
        replicas.sort(key=lambda replica: (order.get(replica.role, len(order)), replica.id))
        return ClusterStatus(model=self._info.name, ready=self.ready(), replicas=replicas)

    @contextlib.asynccontextmanager
    async def generate(self, request: api.GenerateRequest) -> AsyncIterator[Generation]:
        """Leaving the context, for any reason, stops the request in every stage."""
        self.requests += 1
        outcome = "cancelled"
        try:
            with contextlib.closing(await self._begin(request)) as generation:
                yield generation
                outcome = "ok" if generation.delivered else outcome
        except RequestError as error:
            outcome = error.code
            raise
        finally:
            self.requests -= 1
            self.metrics.requests.labels(outcome).inc()

    async def _begin(self, message: api.GenerateRequest) -> Generation:
        timeline = Timeline()
        if self._replica.draining:
            raise unavailable("this gateway is shutting down")
        self.check_model(message.model)
        request = validate(message, self._info)
        context = await self.peers.wait_for("prefill or decode", self.peers.context_length)
        media = await self._read_media(request, context)
        characters = sum(len(p) + 1 for t in request.turns for p in t.parts if isinstance(p, str))
        if characters > context * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(f"{characters} characters cannot fit a context of {context} tokens")
        cuts = [file.cut for file in media]
        prompt = await asyncio.to_thread(self._prompts.write, request.turns, cuts)

        length, room = len(prompt.tokens), context - len(prompt.tokens)
        if not length:
            raise invalid("messages", "the prompt is empty")
        asked = message.sampling.max_tokens or 1  # A default, unlike a request, is cut to fit.
        if asked > room:
            raise too_long(
                f"a prompt of {length} tokens and an answer of {asked} exceed "
                f"the context length of {context}"
            )
        answer = Answer(
            self._vocabulary,
            min(room, request.max_tokens or room),
            () if request.ignore_eos else self._end_tokens,
            request.stops,
            logprobs=request.draw.top_logprobs is not None,
        )
        timeline.add("prepare", self._id, timeline.arrived, length)
        return Generation(self._backend, timeline, prompt, media, request.draw, answer)

    async def _read_media(self, request: ChatRequest, context: int) -> list[Media]:
        """One at a time, so that no more is decoded than the context could hold."""
        media, tokens = [], 0
        for part in request.images:
            assert self._family.vision
            media.append(await self._media.read(part))
            tokens += len(media[-1].cut.hashes) * self._family.vision.unit_tokens
            if tokens > context:
                raise too_long(
                    f"the images up to {part.field} take {tokens} tokens, which exceeds "
                    f"the context length of {context}"
                )
        return media

    async def close(self) -> None:
        await self._media.close()
