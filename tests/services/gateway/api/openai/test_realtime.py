"""Realtime transcription through OpenAI's SDK, with whisper-tiny. Silence does not reach it."""

import asyncio
import base64
import contextlib
import json
import socket
import threading
from functools import partial

import av
import httpx
import numpy as np
import openai
import pytest
from openai.types.realtime import RealtimeServerEvent, RealtimeTranscriptionSessionCreateResponse
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

from support.cluster import eventually, local_cluster
from support.processes import WHISPER
from support.recordings import RATE, spoken
from triptych.services.gateway.api.openai.realtime import items
from triptych.services.gateway.request.errors import unavailable
from triptych.services.gateway.routing import arbiter
from triptych.services.gateway.tasks.transcribe import Transcriber
from triptych.services.gateway.tenants import registry

SERVER_EVENT = TypeAdapter(RealtimeServerEvent)
COMPLETED = "conversation.item.input_audio_transcription.completed"
MORNING = "Good morning, and welcome to the school."
WEATHER = "The weather will be cold in the north of the country."
CODECS = {"audio/pcm": "pcm_s16le", "audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
TENANTS = {
    "speech": {"models": ["speech"]},
    "both": {},
    "text": {"models": ["tiny"]},
    "single": {"limits": {"requests": 1}},
    "revoked": {},
}
SECOND = bytes(48_000)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return tmp_path_factory.mktemp("keys")


def key_of(tenant):
    return f"SECRET-0123456789-{tenant}"


@pytest.fixture(scope="module")
def cluster(text_model, keys):
    for name in TENANTS:
        (keys / name).write_text(key_of(name))
    tenants = {name: own | {"keys_file": str(keys / name)} for name, own in TENANTS.items()}
    models = {
        "speech": {
            "model": WHISPER,
            "served_model_name": "whisper",
            "slo": {"ttft_seconds": 1e-3},
        }
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
        patch.setattr(registry, "REFRESH_SECONDS", 0.05)
        patch.setattr(arbiter, "TIMEOUT_SECONDS", 60)
        settings = {"tenants": tenants, "models": models, "limits": {"request_mb": 4}}
        with local_cluster(text_model, "epd", **settings) as cluster:
            yield cluster


class Session:
    """The SDK's connection. Each event that it receives is validated with the SDK's types."""

    def __init__(self, connection):
        self.connection = connection
        self.buffer = connection.input_audio_buffer
        self.created = self.next()

    def next(self):
        data = json.loads(self.connection.recv_bytes())
        if "session" in data:
            RealtimeTranscriptionSessionCreateResponse.model_validate(data["session"], strict=True)
        return SERVER_EVENT.validate_python(data, strict=True)

    def until(self, kind):
        events = [self.next()]
        while events[-1].type != kind:
            assert events[-1].type != "error", events[-1]
            events.append(self.next())
        return events

    def update(self, **changes):
        session = {"type": "transcription", "audio": {"input": changes}}
        self.connection.session.update(session=session)
        return self.next()

    def append(self, data, size=4801):
        for start in range(0, len(data), size):
            self.buffer.append(audio=base64.b64encode(data[start : start + size]).decode())

    def assert_closed(self, error_code, close_code):
        assert self.next().error.code == error_code
        with pytest.raises(ConnectionClosed) as closed:
            self.next()
        assert closed.value.rcvd.code == close_code


@contextlib.contextmanager
def session_of(cluster, tenant="speech", **options):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=key_of(tenant))
    with client, client.realtime.connect(**options) as connection:
        yield Session(connection)


def plain_socket(cluster, path="/v1/realtime", **options):
    return connect(cluster.url.replace("http", "ws") + path, proxy=None, **options)


def refusal(opening):
    with pytest.raises(InvalidStatus) as raised, opening():
        pass
    response = raised.value.response
    assert response.headers["x-request-id"]
    return response.status_code, json.loads(response.body)["error"]["code"]


def logged(cluster, session):
    """Waits for a session's line in the request log."""
    recent = cluster.service("gateway").gateway.request_log.recent
    request_id = session.created.session.id.removeprefix("sess_")
    return eventually(lambda: [e for e in recent.copy() if e["request_id"] == request_id])[0]


def encoded(samples, kind="audio/pcm"):
    encoder = av.CodecContext.create(CODECS[kind], "w")
    encoder.sample_rate = 24_000 if kind == "audio/pcm" else 8000
    encoder.layout = "mono"
    encoder.format = "s16"
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.rate = RATE
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def deltas(events, item_id):
    return [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item_id]


def test_the_server_finds_turns_and_transcribes_each(cluster):
    first = np.concatenate([np.zeros(RATE, np.int16), spoken(MORNING, pause=1.5)])
    with session_of(cluster, model="whisper") as session:
        assert session.created.session.audio.input.turn_detection.type == "server_vad"
        session.append(encoded(np.concatenate([first, spoken(WEATHER, pause=1)])))
        events = session.until(COMPLETED) + session.until(COMPLETED)
    one, two = [event for event in events if event.type == COMPLETED]
    assert "morning" in one.transcript.lower() and "country" in two.transcript
    for done in (one, two):
        own = [e for e in events if (getattr(e, "item_id", None) or e.item.id) == done.item_id]
        kinds = ["speech_started", "speech_stopped", "committed", "added", "done"]
        assert [e.type.rpartition(".")[2] for e in own] == [*kinds, "delta", "completed"]
        assert "".join(deltas(events, done.item_id)) == done.transcript
        assert own[1].audio_end_ms - own[0].audio_start_ms == round(1000 * done.usage.seconds)
    assert own[0].audio_start_ms == pytest.approx(1000 * len(first) / RATE - 300, abs=100)
    assert own[2].previous_item_id == one.item_id
    entry = logged(cluster, session)
    assert (entry["tenant"], entry["outcome"], entry["media_units"]) == ("speech", "ok", 2)
    assert entry["completion_tokens"] > 10 and "slo" not in entry


@pytest.mark.parametrize(
    "kind",
    ["audio/pcmu", *(pytest.param(k, marks=pytest.mark.slow) for k in ("audio/pcm", "audio/pcma"))],
)
def test_a_client_commits_by_hand(cluster, kind):
    with session_of(cluster, "both", extra_query={"intent": "transcription"}) as session:
        transcription = {"model": "whisper", "language": "en"}
        updated = session.update(
            format={"type": kind}, transcription=transcription, turn_detection=None
        )
        settings = updated.session.audio.input
        assert (settings.format.type, settings.turn_detection) == (kind, None)
        session.append(encoded(spoken("This is thrown away.", pause=0)[:RATE], kind))
        session.buffer.clear()
        assert session.next().type == "input_audio_buffer.cleared"
        session.append(encoded(spoken(MORNING, pause=1.5), kind))
        early = session.next()  # A pause gives text before the commit.
        session.append(encoded(spoken(WEATHER, pause=0), kind))
        session.buffer.commit()
        events = [early, *session.until(COMPLETED)]
    done = events[-1]
    assert early.delta.lower().startswith("good morning") and "country" in done.transcript
    assert "".join(deltas(events, done.item_id)) == done.transcript


def update(**changes):
    return {"type": "session.update", "session": {"audio": {"input": changes}}}


BAD_EVENTS = [
    ({}, "type"),
    ({"type": "response.create"}, "type"),
    ({"type": "input_audio_buffer.append"}, "audio"),
    ({"type": "input_audio_buffer.append", "audio": "é?"}, "audio"),
    ({"type": "input_audio_buffer.commit"}, None),
    ({"type": "session.update", "session": {"type": "realtime"}}, "session.type"),
    ({"type": "session.update", "session": {"include": ["logprobs"]}}, "session.include"),
    (update(format={"type": "audio/opus"}), "session.audio.input.format.type"),
    (update(format={"type": "audio/pcmu", "rate": 16000}), "session.audio.input.format.rate"),
    (update(turn_detection={"type": "semantic_vad"}), "session.audio.input.turn_detection.type"),
    (update(turn_detection={"threshold": 2}), "session.audio.input.turn_detection.threshold"),
    (update(transcription={"language": "elvish"}, turn_detection=None), "language"),
    (
        update(transcription={"languages": ["en", "de"]}),
        "session.audio.input.transcription.languages",
    ),
    (update(transcription={"model": "absent"}), "model"),
    (update(transcription={"model": "tiny"}), "model"),
]


@pytest.mark.parametrize("options", [{"model": "whisper"}, {}])
def test_a_bad_event_fails_alone(cluster, options):
    with session_of(cluster, "both", **options) as session:
        for text in ("{", "[]", b"\xff\x00", "[" * 1000, json.dumps([0] * 200_000)):
            session.connection.send_raw(text)
            assert session.next().error.type == "invalid_request_error"
        for number, (event, field) in enumerate(reversed(BAD_EVENTS)):
            session.connection.send_raw(json.dumps(event | {"event_id": str(number)}))
            error = session.next().error
            assert (error.param, error.event_id) == (field, str(number) if event else None)
        settings = session.update().session.audio.input
        assert settings.turn_detection.threshold == 0.5 and not settings.transcription.language
        session.append(SECOND)
        session.buffer.commit()
        done = session.until(COMPLETED)[-1]
        assert (done.transcript, done.usage.seconds) == ("", 1)
    assert logged(cluster, session)["outcome"] == "ok"


def test_an_update_changes_only_what_it_names(cluster):
    with session_of(cluster) as session:
        session.update(
            transcription={"languages": ["de"], "prompt": "Guten Tag"},
            turn_detection={"type": "server_vad", "threshold": 0.75},
            noise_reduction={"type": "near_field"},
        )
        updated = session.update(
            transcription={"language": None},
            turn_detection={"type": "server_vad", "silence_duration_ms": 200},
        )
        settings = updated.session.audio.input
        assert (settings.transcription.language, settings.transcription.prompt) == (
            None,
            "Guten Tag",
        )
        turns = settings.turn_detection
        assert (turns.threshold, turns.silence_duration_ms) == (0.75, 200)
        session.connection.send({"type": "session.update", "session": updated.session.to_dict()})
        assert session.next().session == updated.session

        session.append(SECOND)
        session.update(turn_detection=None)
        session.append(SECOND)
        assert "within a turn" in session.update(format={"type": "audio/pcma"}).error.message
        session.buffer.commit()
        assert session.until(COMPLETED)[-1].usage.seconds == 2


def test_keys_tenants_and_limits_decide_the_handshake(cluster):
    assert refusal(lambda: session_of(cluster, "nobody")) == (401, "invalid_api_key")
    assert refusal(lambda: session_of(cluster, "text", model="whisper")) == (404, "model_not_found")
    assert refusal(lambda: session_of(cluster, "text")) == (400, "invalid_request")
    assert refusal(lambda: plain_socket(cluster, "/v1/models")) == (404, "not_found")
    with session_of(cluster, "single", model="whisper"):
        assert refusal(lambda: session_of(cluster, "single")) == (429, "rate_limit_exceeded")
    headers = {"authorization": f"Bearer {key_of('speech')}"}
    assert "WebSocket" in httpx.get(f"{cluster.url}/v1/realtime", headers=headers).text


def test_only_the_servers_own_pages_may_connect(cluster):
    offered = ["realtime", f"openai-insecure-api-key.{key_of('speech')}"]
    with plain_socket(cluster, subprotocols=offered, origin=cluster.url) as own:
        assert own.subprotocol == "realtime" and "session.created" in own.recv()
    for origin in ("https://other.example", "null"):
        opening = partial(plain_socket, cluster, subprotocols=offered, origin=origin)
        assert refusal(opening) == (403, "forbidden")


def test_a_revoked_key_ends_its_session(cluster, keys):
    with session_of(cluster, "revoked") as session:
        (keys / "revoked").write_text(key_of("replaced"))
        headers = {"authorization": f"Bearer {key_of('revoked')}"}
        eventually(lambda: httpx.get(f"{cluster.url}/v1/models", headers=headers).is_error)
        session.buffer.clear()
        session.assert_closed("invalid_api_key", 1008)


def test_a_message_counts_as_it_arrives_and_may_not_pass_the_limit(cluster):
    message = Frame(Opcode.TEXT, b" " * (5 << 20)).serialize(mask=True)
    with session_of(cluster) as session:
        raw = session.connection._connection.socket
        raw.sendall(message[: 3 << 20])
        eventually(lambda: cluster.gauge("buffered_bytes") > 2 << 20)
        raw.sendall(message[3 << 20 :])
        session.assert_closed("request_too_large", 1009)
    assert logged(cluster, session)["outcome"] == "request_too_large"


@contextlib.contextmanager
def stalled_model(monkeypatch):
    """Yields an event that is set once a window waits. Windows have no text afterwards."""
    entered = threading.Event()
    released = threading.Event()

    async def wait(*_):
        entered.set()
        await asyncio.to_thread(released.wait)
        return []

    monkeypatch.setattr(Transcriber, "transcribe_window", wait)
    try:
        yield entered
    finally:
        released.set()


def test_a_client_that_outruns_the_model_waits_and_loses_nothing(cluster, monkeypatch):
    sizes = []
    add = items.Item.add

    def noting_add(item, pcm):
        add(item, pcm)
        sizes.append(len(item.waiting))

    monkeypatch.setattr(items.Item, "add", noting_add)
    with session_of(cluster) as session:
        session.update(turn_detection=None, format={"type": "audio/pcmu"})
        sound = encoded(spoken(MORNING, pause=1), "audio/pcmu")
        sound += b"\xff" * (300 * 8000 - len(sound))
        with stalled_model(monkeypatch) as entered:
            session.append(sound, size=len(sound))
            session.buffer.commit()
            assert entered.wait(60)
            eventually(lambda: sizes[-1] > items.MAX_WAITING_BYTES)
        assert session.until(COMPLETED)[-1].usage.seconds == 300
    assert max(sizes) < 1.1 * items.MAX_WAITING_BYTES


def test_a_client_that_leaves_before_its_transcript_is_cancelled(cluster, monkeypatch):
    with stalled_model(monkeypatch) as entered:
        with session_of(cluster) as session:
            session.append(encoded(spoken(MORNING, pause=1)))
            assert entered.wait(60)
        assert logged(cluster, session)["outcome"] == "cancelled"


def test_an_item_fails_alone(cluster, monkeypatch):
    async def fail(*_):
        raise unavailable("no encoder is running")

    monkeypatch.setattr(Transcriber, "transcribe_window", fail)
    with session_of(cluster) as session:
        session.update(turn_detection=None)
        session.append(encoded(spoken(MORNING, WEATHER, pause=1)))
        session.buffer.commit()
        committed, *_, failed = session.until("conversation.item.input_audio_transcription.failed")
        assert (failed.item_id, failed.error.code) == (committed.item_id, "unavailable")
        session.append(SECOND)
        session.buffer.commit()
        assert session.until(COMPLETED)[-1].transcript == ""
    assert logged(cluster, session)["outcome"] == "unavailable"


@pytest.mark.slow
def test_a_server_without_keys_its_timeout_and_its_drain():
    with contextlib.ExitStack() as stack:
        settings = {"limits": {"client_seconds": 3}, "notice_seconds": 0}
        cluster = stack.enter_context(local_cluster(WHISPER, "epd", **settings))
        cluster.assert_idle = lambda: None  # Its gateway will have gone.
        port = httpx.URL(cluster.url).port
        assert refusal(lambda: plain_socket(cluster, origin="https://other.example"))[0] == 403
        rebound = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        name = f"other.example:{port}"
        opening = partial(
            connect, f"ws://{name}/v1/realtime", sock=rebound, origin=f"http://{name}"
        )
        assert refusal(opening)[0] == 403

        idle = stack.enter_context(session_of(cluster))
        speaking = stack.enter_context(session_of(cluster))
        with session_of(cluster) as frozen:
            frozen.connection._connection.protocol.send_frame = lambda _: None  # It sends no pong.
            assert frozen.next().error.code == "timeout"
            del frozen.connection._connection.protocol.send_frame

        speaking.append(encoded(spoken(MORNING, pause=0)))
        assert speaking.next().type == "input_audio_buffer.speech_started"
        stopping = threading.Thread(target=cluster.run, args=[cluster.replica("gateway").stop()])
        stopping.start()
        idle.assert_closed("unavailable", 1012)
        speaking.append(SECOND)
        assert "morning" in speaking.until(COMPLETED)[-1].transcript.lower()
        speaking.assert_closed("unavailable", 1012)
        stopping.join()
        assert logged(cluster, speaking)["outcome"] == logged(cluster, idle)["outcome"] == "ok"
