"""OpenAI's routes for transcription and translation."""

import contextlib
import html
from typing import Literal

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import CommonBody, Int64, Json
from triptych.services.gateway.api.http.exchange import (
    END_OF_STREAM,
    Exchange,
    SendEvents,
    sse_event,
)
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.registry import TRANSCRIBE_STREAM
from triptych.services.gateway.tasks.transcribe import Transcriber


class TranscriptionForm(CommonBody):
    file: bytes
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = 0
    seed: Int64 | None = None
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = []

    def to_request(self) -> api.TranscribeRequest:
        """Returns the options without the file, which the message would copy."""
        request = api.TranscribeRequest(
            timestamps=self.response_format not in ("json", "text"),
            word_timestamps="word" in self.timestamp_granularities,
            **self.model_dump(include={"language", "prompt", "temperature", "seed"}),
            **self.common(),
        )
        if request.word_timestamps and self.response_format != "verbose_json":
            raise invalid("timestamp_granularities", "words need the response_format verbose_json")
        if self.stream and request.timestamps:
            raise invalid("stream", "needs the response_format json or text")
        return request


class Transcription(Exchange):
    task = TRANSCRIBE_STREAM
    translates = False

    def __init__(self, body: TranscriptionForm) -> None:
        super().__init__(body)
        self.request.translate = self.translates
        self._form = body

    async def answer(self, result: Transcriber) -> Json | str:
        transcript = await result.whole(self._form.file)
        kind = self._form.response_format
        if kind.endswith("json"):
            return _as_json(transcript, self._form, self.translates)
        return f"{transcript.text if kind == 'text' else _subtitles(transcript, kind)}\n"

    async def stream(self, result: Transcriber, send: SendEvents) -> None:
        text = ""
        async with contextlib.aclosing(result.segments(self._form.file)) as segments:
            async for segment in segments:
                delta = segment.text if text else segment.text.lstrip()
                text += delta
                await send(sse_event({"type": "transcript.text.delta", "delta": delta}), True)
        await send(sse_event({"type": "transcript.text.done", "text": text}) + END_OF_STREAM, False)


class Translation(Transcription):
    translates = True


def _as_json(transcript: api.Transcript, form: TranscriptionForm, translate: bool) -> Json:
    body: Json = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": transcript.seconds},
    }
    if form.response_format == "json":
        return body
    segments = [
        {
            "id": index,
            "seek": round(segment.start_seconds * 100),
            "start": round(segment.start_seconds, 2),
            "end": round(segment.end_seconds, 2),
            "text": segment.text,
            "tokens": list(segment.token_ids),
            "temperature": segment.temperature,
            "avg_logprob": segment.mean_logprob,
            "compression_ratio": segment.compression_ratio,
            "no_speech_prob": segment.no_speech_probability,
        }
        for index, segment in enumerate(transcript.segments)
    ]
    if "word" in form.timestamp_granularities:
        body["words"] = [
            {
                "word": w.text.strip(),
                "start": round(w.start_seconds, 2),
                "end": round(w.end_seconds, 2),
            }
            for segment in transcript.segments
            for w in segment.words
        ]
    return body | {
        "task": "translate" if translate else "transcribe",
        "language": transcript.language,
        "duration": transcript.seconds,
        "segments": segments,
    }


def _subtitles(transcript: api.Transcript, kind: str) -> str:
    def timestamp(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        point = "," if kind == "srt" else "."
        clock = f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}"
        return f"{clock}{point}{milliseconds:03d}"

    cues = ["WEBVTT\n"] if kind == "vtt" else []
    for number, segment in enumerate(transcript.segments, 1):
        text = " ".join(segment.text.split())  # A blank line would end the cue.
        text = html.escape(text, quote=False) if kind == "vtt" else text.replace("-->", "->")
        times = f"{timestamp(segment.start_seconds)} --> {timestamp(segment.end_seconds)}"
        cues.append(f"{number}\n{times}\n{text}\n" if kind == "srt" else f"{times}\n{text}\n")
    return "\n".join(cues)
