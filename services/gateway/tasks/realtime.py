"""Transcribes streamed audio. An utterance is transcribed again as it grows, until it ends."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import numpy as np

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.media.speech import is_steady
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.transcribe import Transcriber
from triptych.services.media import audio
from triptych.services.runtime.tasks import discard

PARTIAL_SECONDS = 1.0  # This much new audio comes between one partial transcript and the next.
LOWEST_RATE = 8_000
HIGHEST_RATE = 192_000

SendUpdate = Callable[[api.TranscriptUpdate], Awaitable[None]]


class RealtimeTranscriber:
    """Turns one request's stream of 16-bit PCM into partial and final transcripts."""

    def __init__(self, transcriber: Transcriber, rate: int, partials: bool = True) -> None:
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise invalid("sample_rate", f"must be {LOWEST_RATE} to {HIGHEST_RATE}, not {rate}")
        self._transcriber = transcriber
        self._partials = partials
        self._input_rate = rate
        self._rate = transcriber.audio.rate
        self._window = transcriber.audio.samples
        self._buffer = audio.NO_SAMPLES  # These samples have no final transcript yet.
        self._offset = 0  # This many samples came before the buffer.
        self._has_partial = False  # The client has a partial text that no final one has replaced.
        self._arrived = asyncio.Event()
        self._drained = asyncio.Event()

    async def run(self, chunks: AsyncIterator[bytes], send: SendUpdate) -> None:
        receiving = asyncio.create_task(self._receive(chunks))
        receiving.add_done_callback(lambda _: self._arrived.set())
        reported = 0  # The buffer's length at the last partial transcript.
        try:
            while not _has_ended(receiving) or len(self._buffer):
                if cut := self._end_of_utterance(ended=receiving.done()):
                    update = await self._transcribe(cut, final=True)
                    reported = 0
                    self._buffer = self._buffer[cut:]
                    self._offset += cut
                    self._drained.set()
                elif (
                    self._partials and len(self._buffer) >= reported + PARTIAL_SECONDS * self._rate
                ):
                    reported = len(self._buffer)
                    update = await self._transcribe(reported, final=False)
                else:
                    self._arrived.clear()
                    await self._arrived.wait()
                    continue
                if update:
                    await send(update)
        finally:
            discard(receiving)

    async def _receive(self, chunks: AsyncIterator[bytes]) -> None:
        """Buffers the client's audio, and makes a client that is faster than the model wait."""
        resampler = audio.Resampler(self._rate)
        second = 2 * self._input_rate  # In bytes.
        data = b""
        async for chunk in chunks:
            data += chunk
            end = len(data) - len(data) % 2  # Half a sample waits for the next chunk.
            for start in range(0, end, second):
                while len(self._buffer) > 2 * self._window:
                    self._drained.clear()
                    await self._drained.wait()
                pcm = data[start : min(end, start + second)]
                self._append(resampler.add_pcm(pcm, self._input_rate))
            data = data[end:]
        self._append(resampler.finish())

    def _append(self, samples: audio.Samples) -> None:
        self._buffer = np.concatenate([self._buffer, samples])
        self._arrived.set()

    def _end_of_utterance(self, ended: bool) -> int:
        """Returns the length of the buffer's first complete utterance, or 0 if it has none."""
        window = self._buffer[: self._window]
        if pause := audio.first_pause(window, self._rate):
            return pause
        if len(self._buffer) > self._window:
            return audio.quietest_cut(window, self._rate)
        return len(window) if ended else 0

    async def _transcribe(self, length: int, final: bool) -> api.TranscriptUpdate | None:
        """Transcribes the buffer's first `length` samples. Returns None if they are silent, and no
        partial text needs replacing."""
        samples = self._buffer[:length]
        if not self._has_partial and is_steady(samples, self._rate):
            return None
        self._has_partial = not final
        start = self._offset / self._rate
        language = self._transcriber.language
        segments = await self._transcriber.transcribe_window(samples, start)
        update = api.TranscriptUpdate(
            text="".join(segment.text for segment in segments),
            final=final,
            start_seconds=start,
            end_seconds=start + length / self._rate,
            language=self._transcriber.language,
        )
        if not final:  # A second of sound is too little to settle the language.
            self._transcriber.language = language
        return update


def _has_ended(receiving: asyncio.Task[None]) -> bool:
    """Whether all of the audio has come. Raises the error of a read that has failed."""
    return receiving.done() and receiving.result() is None
