"""Transcribes sound as it comes: an utterance is written again as it grows, until it ends."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import numpy as np

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.media import audio
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.transcribe import Transcriber

PARTIAL_SECONDS = 1.0  # Of new sound, between one partial text and the next.
LOWEST_RATE, HIGHEST_RATE = 8_000, 192_000


class RealtimeTranscriber:
    def __init__(self, transcriber: Transcriber, rate: int) -> None:
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise invalid("sample_rate", f"must be {LOWEST_RATE} to {HIGHEST_RATE}, not {rate}")
        self._transcriber, self._given_rate = transcriber, rate
        self._rate, self._window = (
            transcriber.speech.audio.rate,
            transcriber.speech.audio.samples,
        )
        self._held, self._done = audio.NOTHING, 0  # Samples: those not yet final, and those before.
        self._arrival, self._room = asyncio.Event(), asyncio.Event()

    async def run(
        self, chunks: AsyncIterator[bytes], send: Callable[[api.TranscriptUpdate], Awaitable[None]]
    ) -> None:
        listening, told = asyncio.create_task(self._listen(chunks)), 0
        listening.add_done_callback(lambda _: self._arrival.set())
        try:
            while not (ended := listening.done() and listening.result()) or len(self._held):
                if cut := self._end_of_utterance(ended):
                    update, told = await self._update(cut, final=True), 0
                    self._held, self._done = self._held[cut:], self._done + cut
                    self._room.set()
                elif len(self._held) >= told + PARTIAL_SECONDS * self._rate:
                    update = await self._update(told := len(self._held), final=False)
                else:
                    self._arrival.clear()
                    await self._arrival.wait()
                    continue
                if update:
                    await send(update)
        finally:
            listening.cancel()

    async def _listen(self, chunks: AsyncIterator[bytes]) -> bool:
        """A client that is faster than the model is made to wait."""
        resampler, odd, second = audio.Resampler(self._rate), b"", 2 * self._given_rate
        async for chunk in chunks:
            data = odd + chunk
            data, odd = data[: len(data) & ~1], data[len(data) & ~1 :]
            for start in range(0, len(data), second):
                while len(self._held) > 2 * self._window:
                    self._room.clear()
                    await self._room.wait()
                self._hold(resampler.add_pcm(data[start : start + second], self._given_rate))
        self._hold(resampler.finish())
        return True

    def _hold(self, samples: audio.Samples) -> None:
        self._held = np.concatenate([self._held, samples])
        self._arrival.set()

    def _end_of_utterance(self, ended: bool) -> int:
        window = self._held[: self._window]
        if pause := audio.first_pause(window, self._rate):
            return pause
        if len(self._held) > self._window:
            return audio.quietest(window, self._rate)
        return len(window) if ended else 0

    async def _update(self, length: int, final: bool) -> api.TranscriptUpdate | None:
        """None for silence."""
        transcriber, start = self._transcriber, self._done / self._rate
        language, samples = transcriber.language, self._held[:length]
        if audio.is_silent(samples, self._rate):
            return None
        segments = await transcriber.window(samples, start)
        update = api.TranscriptUpdate(
            text="".join(segment.text for segment in segments),
            final=final,
            start_seconds=start,
            end_seconds=start + length / self._rate,
            language=transcriber.language,
        )
        if not final:  # A second of sound is too little to settle the language.
            transcriber.language = language
        return update
