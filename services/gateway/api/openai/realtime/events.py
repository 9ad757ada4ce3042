"""The events that a client may send, and the settings that they give its session."""

import uuid
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json, OpenModel, StrictModel, read_body
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.media.turns import TurnOptions
from triptych.services.gateway.request.errors import RequestError, invalid
from triptych.services.gateway.tasks.transcribe import MAX_PROMPT_CHARACTERS

PCM = "audio/pcm"
PCM_RATE = 24_000
G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
G711_RATE = 8000
DEFAULT_TURNS = TurnOptions()

Name = Annotated[str, Field(max_length=512)]
Milliseconds = Annotated[int, Field(ge=0, le=10_000)]


class Changes(StrictModel):
    """Settings in which null clears a field, and a field that is left out keeps its value."""

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if name not in cls.ignored_fields}
        return {k: v for k, v in given.items() if v is not None or k in cls.model_fields}


class Format(StrictModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Field(ge=8000, le=48_000)] | None = None


class Transcription(Changes):
    ignored_fields = ("delay",)
    model: Name | None = None
    language: Name | None = None
    languages: list[Name] | None = None
    prompt: str | None = None


class ServerVad(StrictModel):
    ignored_fields = ("create_response", "interrupt_response")  # A transcript gets no response.
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Field(ge=0, le=1)] = DEFAULT_TURNS.threshold
    prefix_padding_ms: Milliseconds = DEFAULT_TURNS.prefix_padding_ms
    silence_duration_ms: Milliseconds = DEFAULT_TURNS.silence_duration_ms


class AudioInput(Changes):
    ignored_fields = ("noise_reduction",)  # The session says that it has none.
    format: Format | None = None
    transcription: Transcription | None = None
    turn_detection: ServerVad | None = None


class Audio(StrictModel):
    input: AudioInput = AudioInput()


class SessionChanges(StrictModel):
    ignored_fields = ("id", "object", "expires_at")  # So that a session can be sent back as it is.
    type: Literal["transcription"] = "transcription"
    audio: Audio = Audio()


class Envelope(OpenModel):
    """The fields of every event."""

    type: Name
    event_id: Name = ""


class ClientEvent(StrictModel):
    ignored_fields = ("type", "event_id")


class Update(ClientEvent):
    session: SessionChanges


class Append(ClientEvent):
    audio: str

    def decoded(self) -> bytes:
        import pybase64  # The GPU's tests run on an image that lacks it.

        try:
            return pybase64.b64decode(self.audio, validate=True)
        except ValueError:
            raise invalid("audio", "is not base64") from None


class Commit(ClientEvent):
    pass


class Clear(ClientEvent):
    pass


CLIENT_EVENTS: dict[str, type[ClientEvent]] = {
    "session.update": Update,
    "input_audio_buffer.append": Append,
    "input_audio_buffer.commit": Commit,
    "input_audio_buffer.clear": Clear,
}


def read_event(kind: str, data: bytes) -> ClientEvent:
    if kind not in CLIENT_EVENTS:
        raise invalid("type", f"must be one of {', '.join(CLIENT_EVENTS)}, not {kind[:80]!r}")
    return read_body(CLIENT_EVENTS[kind], data)


@dataclass(frozen=True)
class SessionSettings:
    model: str = ""
    language: str = ""
    prompt: str = ""
    format: str = PCM
    rate: int = PCM_RATE
    turns: TurnOptions | None = DEFAULT_TURNS  # With None, only the client ends a turn.

    def changed(self, changes: AudioInput) -> Self:
        """Raises RequestError."""
        settings = self
        if changes.format:
            settings = settings._with_format(changes.format)
        if changes.transcription:
            settings = settings._with_transcription(changes.transcription)
        if changes.turn_detection:
            given = changes.turn_detection.model_dump(exclude_unset=True, exclude={"type"})
            settings = replace(settings, turns=replace(self.turns or DEFAULT_TURNS, **given))
        elif "turn_detection" in changes.model_fields_set:
            settings = replace(settings, turns=None)
        return settings

    def _with_format(self, given: Format) -> Self:
        if given.type == PCM:
            return replace(self, format=PCM, rate=given.rate or PCM_RATE)
        if given.rate not in (None, G711_RATE):
            raise invalid("session.audio.input.format.rate", f"must be {G711_RATE} for G.711")
        return replace(self, format=given.type, rate=G711_RATE)

    def _with_transcription(self, given: Transcription) -> Self:
        languages = {*(given.languages or ()), given.language or ""} - {""}
        if len(languages) > 1:
            cause = "must name one language, or none for it to be detected"
            raise invalid("session.audio.input.transcription.languages", cause)
        settings = replace(self, model=given.model or self.model)
        if given.model_fields_set & {"language", "languages"}:
            settings = replace(settings, language="".join(languages))
        if "prompt" in given.model_fields_set:
            settings = replace(settings, prompt=(given.prompt or "")[-MAX_PROMPT_CHARACTERS:])
        return settings

    def to_request(self) -> api.TranscribeRequest:
        return api.TranscribeRequest(model=self.model, language=self.language, prompt=self.prompt)

    def to_json(self) -> Json:
        """Returns the session's `audio.input`."""
        return {
            "format": {"type": PCM, "rate": self.rate}
            if self.format == PCM
            else {"type": self.format},
            "noise_reduction": None,
            "transcription": {
                "model": self.model or None,
                "language": self.language or None,
                "prompt": self.prompt,
            },
            "turn_detection": {"type": "server_vad", **asdict(self.turns)} if self.turns else None,
        }


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def server_event(kind: str, **fields: object) -> Json:
    return {"type": kind, "event_id": new_id("event"), **fields}


def error_event(error: RequestError, client_event_id: str = "") -> Json:
    body = Exchange.error_body(error)["error"]
    return server_event("error", error=body | {"event_id": client_event_id or None})
