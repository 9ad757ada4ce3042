"""OpenAI's input audio buffer: it cuts a session's sound into items, and announces them."""

import asyncio

from triptych.services.gateway.api.http.websocket import EventSocket
from triptych.services.gateway.api.openai.realtime.events import (
    G711_CODECS,
    SessionSettings,
    server_event,
)
from triptych.services.gateway.api.openai.realtime.items import Item, ItemQueue
from triptych.services.gateway.media.turns import SpeechStarted, TurnDetector
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.transcribe import Transcriber
from triptych.services.media.audio import decode_g711

SLICE_BYTES = 32 << 10  # Other requests get a turn after so much of a large event.


class InputBuffer:
    def __init__(self, socket: EventSocket, queue: ItemQueue, settings: SessionSettings) -> None:
        self._socket = socket
        self._queue = queue
        self.settings = settings
        self.transcriber: Transcriber | None = None  # It must be set before any sound comes.
        self._seconds = 0.0  # The length of all the sound so far.
        self._half_sample = b""
        self._item: Item | None = None  # The one that is being added to.
        self._previous_id: str | None = None
        self._detector = self._new_detector()

    def _new_detector(self) -> TurnDetector | None:
        turns = self.settings.turns
        return TurnDetector(self.settings.rate, turns, self._seconds) if turns else None

    def configure(self, settings: SessionSettings) -> None:
        """Changes nothing if it raises RequestError."""
        is_same_format = (
            settings.format == self.settings.format and settings.rate == self.settings.rate
        )
        if self._item and not is_same_format:
            cause = "cannot change within a turn; commit or clear the buffer first"
            raise invalid("session.audio.input.format", cause)
        self.settings = settings
        if not is_same_format:
            self._half_sample = b""
        elif self._detector and settings.turns:
            self._detector.options = settings.turns
            return
        else:
            self._flush_detector()
        self._detector = self._new_detector()

    async def append(self, data: bytes) -> None:
        for start in range(0, len(data), SLICE_BYTES):
            await self._queue.wait_for_room()
            await self._add(self._to_pcm(data[start : start + SLICE_BYTES]))
            await asyncio.sleep(0)

    def _to_pcm(self, data: bytes) -> bytes:
        if codec := G711_CODECS.get(self.settings.format):
            return decode_g711(data, codec)
        data = self._half_sample + data
        end = len(data) - len(data) % 2
        self._half_sample = data[end:]
        return data[:end]

    async def _add(self, pcm: bytes) -> None:
        self._seconds += len(pcm) / 2 / self.settings.rate
        if not self._detector:
            self._add_to_item(pcm)
            return
        for piece in self._detector.add(pcm):
            if isinstance(piece, bytes):
                self._add_to_item(piece)
                continue
            item = self._open_item()
            milliseconds = round(piece.seconds * 1000)
            if isinstance(piece, SpeechStarted):
                await self._send("speech_started", item_id=item.id, audio_start_ms=milliseconds)
            else:
                await self._send("speech_stopped", item_id=item.id, audio_end_ms=milliseconds)
                await self._commit_item(item)
                await self._queue.wait_for_room()

    async def commit(self) -> None:
        """Raises RequestError."""
        self._flush_detector()
        self._half_sample = b""
        if not self._item:
            error = invalid("", "the input audio buffer is empty, so there is nothing to commit")
            error.code = "input_audio_buffer_commit_empty"  # Clients pass over this one.
            raise error
        await self._commit_item(self._item)

    async def clear(self) -> None:
        if self._detector:
            self._detector.flush()
        self._half_sample = b""
        if self._item:
            self._item.clear()
            self._item = None
        await self._send("cleared")

    def _flush_detector(self) -> None:
        if self._detector:
            self._add_to_item(self._detector.flush())

    def _add_to_item(self, pcm: bytes) -> None:
        if pcm:
            self._open_item().add(pcm)

    def _open_item(self) -> Item:
        if not self._item:
            assert self.transcriber
            # Each item has a transcriber of its own, and so detects its own language.
            transcriber = self.transcriber.with_options(self.settings.to_request())
            self._item = Item(self.settings.rate, transcriber)
            self._queue.add(self._item)
        return self._item

    async def _commit_item(self, item: Item) -> None:
        await self._send("committed", item_id=item.id, previous_item_id=self._previous_id)
        message = {
            "id": item.id,
            "object": "realtime.item",
            "type": "message",
            "status": "completed",
            "role": "user",
            "content": [{"type": "input_audio", "transcript": None}],
        }
        for kind in ("conversation.item.added", "conversation.item.done"):
            event = server_event(kind, item=message, previous_item_id=self._previous_id)
            await self._socket.send(event)
        item.commit()  # Only now may its transcript follow.
        self._previous_id = item.id
        self._item = None

    async def _send(self, kind: str, **fields: object) -> None:
        await self._socket.send(server_event(f"input_audio_buffer.{kind}", **fields))
