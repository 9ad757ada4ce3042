"""One transcription session, which is one call: it answers the client's events until it ends."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import read_body
from triptych.services.gateway.api.http.websocket import EventSocket, SocketClosedError
from triptych.services.gateway.api.openai.realtime import events
from triptych.services.gateway.api.openai.realtime.input_buffer import InputBuffer
from triptych.services.gateway.api.openai.realtime.items import ItemQueue
from triptych.services.gateway.call import Call, Calls
from triptych.services.gateway.request.admission import SMALL_BYTES
from triptych.services.gateway.request.complexity import check_json
from triptych.services.gateway.request.errors import RequestError, invalid
from triptych.services.gateway.tasks.registry import TRANSCRIBE_REALTIME
from triptych.services.gateway.tasks.transcribe import Transcriber
from triptych.services.runtime.tasks import discard

# An error with one of these statuses fails one event alone. Any other ends the session.
EVENT_STATUSES = (400, 404, 413)

T = TypeVar("T")


class Session:
    def __init__(self, calls: Calls, call: Call, socket: EventSocket, authorization: str) -> None:
        self._calls = calls
        self._call = call
        self._socket = socket
        self._authorization = authorization
        self._expires_at = int(time.time() + calls.settings.limits.request_seconds)
        self._queue = ItemQueue(socket)
        self._buffer = InputBuffer(socket, self._queue, events.SessionSettings())
        self._is_answering = False

    async def use_model(self, name: str) -> Transcriber:
        """Admits the call to its model, or checks that it is the model already in use. An empty
        name means the default one. Raises RequestError."""
        if self._buffer.transcriber and not name:
            return self._buffer.transcriber
        slot = await self._call.models.resolve(name, TRANSCRIBE_REALTIME.needs)
        if not self._buffer.transcriber:
            slot.serving().handler(TRANSCRIBE_REALTIME)  # A call can run only once, so check first.
            request = api.TranscribeRequest(model=name)
            self._buffer.transcriber = await self._call.run(TRANSCRIBE_REALTIME, request)
            self._buffer.configure(replace(self._buffer.settings, model=name or slot.settings.name))
        elif slot is not self._call.slot:
            raise invalid("model", f"cannot change from {self._buffer.settings.model!r}")
        return self._buffer.transcriber

    async def run(self) -> None:
        """Returns when the client leaves, or the gateway drains, with no transcript owed.

        Raises SocketClosedError if one is owed, and RequestError if the session or an item failed.
        """
        await self._send_settings("session.created")
        tasks = [
            asyncio.create_task(self._answer_events()),
            asyncio.create_task(self._transcribe()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except SocketClosedError:
            if any(not item.is_cleared for item in self._queue.items):
                raise
        finally:
            for task in tasks:
                discard(task)
        if self._queue.failure:
            raise self._queue.failure

    def _should_leave(self) -> bool:
        """A drain ends the session between turns, when that loses no speech."""
        return self._calls.draining and not self._queue.items and not self._is_answering

    async def _transcribe(self) -> None:
        while not self._should_leave():
            await self._queue.transcribe_next()

    async def _answer_events(self) -> None:
        while not self._should_leave():
            await self._queue.wait_for_room()
            await self._answer_next()
            await asyncio.sleep(0)

    async def _answer_next(self) -> None:
        data = await self._socket.receive()
        if data is None:
            return
        self._calls.tenants.identify(self._authorization)  # A key that is revoked gets no more.
        self._is_answering = True
        event_id = ""
        try:
            await _parse(data, lambda: check_json(data, self._calls.intake.limits))
            envelope = await _parse(data, lambda: read_body(events.Envelope, data))
            event_id = envelope.event_id
            await self._apply(await _parse(data, lambda: events.read_event(envelope.type, data)))
        except RequestError as error:
            if error.http_status not in EVENT_STATUSES:
                raise
            await self._socket.send(events.error_event(error, event_id))
        self._is_answering = False

    async def _apply(self, event: events.ClientEvent) -> None:
        if isinstance(event, events.Update):
            await self._update(event.session.audio.input)
        elif isinstance(event, events.Append):
            await self.use_model("")
            await self._buffer.append(event.decoded())
        elif isinstance(event, events.Commit):
            await self._buffer.commit()
        else:
            await self._buffer.clear()

    async def _update(self, changes: events.AudioInput) -> None:
        if changes.transcription:
            transcriber = await self.use_model(changes.transcription.model or "")
            # This checks the language.
            transcriber.with_options(self._buffer.settings.changed(changes).to_request())
        self._buffer.configure(self._buffer.settings.changed(changes))
        await self._send_settings("session.updated")

    async def _send_settings(self, kind: str) -> None:
        session = {
            "id": f"sess_{self._call.timeline.request_id}",
            "object": "realtime.transcription_session",
            "type": "transcription",
            "expires_at": self._expires_at,
            "audio": {"input": self._buffer.settings.to_json()},
        }
        await self._socket.send(events.server_event(kind, session=session))


async def _parse(data: bytes, read: Callable[[], T]) -> T:
    """Reads a large message off the event loop."""
    return await asyncio.to_thread(read) if len(data) > SMALL_BYTES else read()
