"""OpenAI's routes for transcription and translation."""

import asyncio
import contextlib
import html
import json
from collections.abc import AsyncGenerator
from typing import Literal

from fastapi.responses import PlainTextResponse
from starlette.formparsers import MultiPartException, MultiPartParser

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.task import Task
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.request import CommonBody, Int64, read_body
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.transcribe import Transcriber

MAX_FIELDS = 32


class TranscriptionForm(CommonBody):
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = 0
    seed: Int64 | None = None
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = []


async def transcribe(translate: bool, http: HttpCall) -> None:
    form, file = await _read_form(http)
    options = form.common() | form.model_dump(include={"language", "prompt", "temperature", "seed"})
    timestamps = form.response_format not in ("json", "text")
    request = api.TranscribeRequest(translate=translate, timestamps=timestamps, **options)
    request.word_timestamps = "word" in form.timestamp_granularities
    if request.word_timestamps and form.response_format != "verbose_json":
        raise invalid("timestamp_granularities", "words need the response_format verbose_json")
    if form.stream and request.timestamps:
        raise invalid("stream", "needs the response_format json or text")
    if form.stream:
        http.keep_alive()
    model, ctx = await http.call.enter(request, Task.TRANSCRIPTION)
    transcriber = Transcriber(model.speech, request, ctx)
    if form.stream:
        return await http.call.finish(_stream(transcriber, file, http))
    transcript = await http.call.finish(transcriber.whole(file))
    if form.response_format.endswith("json"):
        return await http.send(_as_json(transcript, form, translate))
    kind = form.response_format
    text = transcript.text if kind == "text" else _subtitles(transcript, kind)
    await http.send(PlainTextResponse(f"{text}\n"))


async def _read_form(http: HttpCall) -> tuple[TranscriptionForm, bytes]:
    async def body() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(http.received), 1 << 20):
            yield bytes(http.received[start : start + (1 << 20)])
            await asyncio.sleep(0)

    if not http.request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("", "the body must be multipart/form-data")
    parser = MultiPartParser(http.request.headers, body(), max_files=1, max_fields=MAX_FIELDS)
    parser.spool_max_size = http.limits.request_bytes  # No recording may go to disk.
    try:
        parts = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise invalid("", f"the form cannot be read: {error!s:.200}") from None
    http.received.clear()
    if (upload := parts.get("file")) is None or isinstance(upload, str):
        raise invalid("file", "must be an uploaded file")
    fields: shapes.Json = {}
    for key, value in parts.multi_items():
        if (name := key.removesuffix("[]")) == "timestamp_granularities" and value:
            fields.setdefault(name, []).append(value)
        elif name != "file" and value:
            fields[name] = value
    form = read_body(TranscriptionForm, json.dumps(fields).encode())
    return form, await upload.read()


async def _stream(transcriber: Transcriber, file: bytes, http: HttpCall) -> None:
    text = ""
    async with contextlib.aclosing(transcriber.segments(file)) as segments:
        async for segment in segments:
            text += (delta := segment.text if text else segment.text.lstrip())
            event = shapes.sse_event({"type": "transcript.text.delta", "delta": delta})
            await http.send_events(event, more=True)
    done = shapes.sse_event({"type": "transcript.text.done", "text": text})
    await http.send_events(done + shapes.END_OF_STREAM, more=False)


def _as_json(transcript: api.Transcript, form: TranscriptionForm, translate: bool) -> shapes.Json:
    usage = {"type": "duration", "seconds": transcript.seconds}
    body: shapes.Json = {"text": transcript.text, "usage": usage}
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
    body |= {"task": "translate" if translate else "transcribe", "language": transcript.language}
    return body | {"duration": transcript.seconds, "segments": segments}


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
