"""A session's items, which are its turns of speech, and their transcription in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.api.http.websocket import EventSocket
from triptych.services.gateway.api.openai.realtime.events import new_id, server_event
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.tasks.realtime import RealtimeTranscriber
from triptych.services.gateway.tasks.transcribe import Transcriber

# A client that is so far ahead of the model is not read from until the model has caught up.
MAX_WAITING_BYTES = 1 << 20
MAX_WAITING_ITEMS = 16
# The transcriber searches all of its buffer for a pause after each chunk, so it gets no tiny ones.
CHUNK_SECONDS = 0.25
TRANSCRIPTION = "conversation.item.input_audio_transcription"


class _ClearedError(Exception):
    """The client has discarded an item's sound."""


class Item:
    """One turn's sound. It is added to until it is committed or cleared."""

    def __init__(self, rate: int, transcriber: Transcriber) -> None:
        self.id = new_id("item")
        self.rate = rate
        self.transcriber = transcriber
        self.seconds = 0.0
        self.waiting = bytearray()  # The PCM that the transcriber has not taken yet.
        self.is_committed = False
        self.is_cleared = False
        self._has_news = asyncio.Event()

    def add(self, pcm: bytes) -> None:
        self.waiting += pcm
        self.seconds += len(pcm) / 2 / self.rate
        if len(self.waiting) >= 2 * self.rate * CHUNK_SECONDS:
            self._has_news.set()

    def commit(self) -> None:
        self.is_committed = True
        self._has_news.set()

    def clear(self) -> None:
        self.is_cleared = True
        self._has_news.set()

    async def take(self) -> bytes:
        """Waits for more sound. Returns none once a committed item has no more."""
        await self._has_news.wait()
        if self.is_cleared:
            raise _ClearedError
        if not self.is_committed:
            self._has_news.clear()
        pcm = bytes(self.waiting)
        self.waiting.clear()
        return pcm


class ItemQueue:
    """Transcribes items one after another, each while its sound arrives, and sends their text."""

    def __init__(self, socket: EventSocket) -> None:
        self._socket = socket
        self.items: deque[Item] = deque()  # Those that lack their last event.
        self.failure: RequestError | None = None  # That of the last item to fail.
        self._has_item = asyncio.Event()
        self._has_room = asyncio.Event()

    def add(self, item: Item) -> None:
        self.items.append(item)
        self._has_item.set()

    async def wait_for_room(self) -> None:
        while (
            len(self.items) > MAX_WAITING_ITEMS
            or sum(len(item.waiting) for item in self.items) > MAX_WAITING_BYTES
        ):
            self._has_room.clear()
            await self._has_room.wait()

    async def transcribe_next(self) -> None:
        while not self.items:
            self._has_item.clear()
            await self._has_item.wait()
        with contextlib.suppress(_ClearedError):
            await self._transcribe(self.items[0])
        self.items.popleft()
        self._has_room.set()

    async def _transcribe(self, item: Item) -> None:
        transcript = ""
        is_sending = False

        async def send_delta(update: api.TranscriptUpdate) -> None:
            nonlocal transcript, is_sending
            delta = update.text if transcript else update.text.lstrip()
            if delta and not item.is_cleared:
                transcript += delta
                is_sending = True
                await self._send(item, "delta", delta=delta)
                is_sending = False

        # A delta cannot be taken back, so partial transcripts would be of no use.
        realtime = RealtimeTranscriber(item.transcriber, item.rate, partials=False)
        try:
            await realtime.run(self._chunks(item), send_delta)
        except RequestError as error:
            if is_sending:  # The client has stopped reading, which ends the session.
                raise
            async for _ in self._chunks(item):
                pass
            self.failure = error.with_traceback(None)
            await self._send(item, "failed", **Exchange.error_body(error))
        else:
            usage = {"type": "duration", "seconds": round(item.seconds, 3)}
            await self._send(item, "completed", transcript=transcript, usage=usage)

    async def _chunks(self, item: Item) -> AsyncIterator[bytes]:
        while pcm := await item.take():
            self._has_room.set()
            yield pcm

    async def _send(self, item: Item, kind: str, **fields: object) -> None:
        event = server_event(f"{TRANSCRIPTION}.{kind}", item_id=item.id, content_index=0, **fields)
        await self._socket.send(event)
