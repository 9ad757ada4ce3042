"""Transcription with the real whisper-tiny, on speech from espeak-ng."""

import re
import threading
import zlib
from functools import partial

import grpc
import httpx
import numpy as np
import openai
import pytest
import torch
import transformers

from support.cluster import local_cluster, question
from support.processes import WHISPER
from support.recordings import RATE, recording, spoken
from triptych import Client
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.encoder import recordings
from triptych.services.encoder.recordings import SpooledRecording

SENTENCES = {
    "morning": "Good morning, and welcome to the first day of the new school year.",
    "weather": "The weather today will be cold, with rain in the north of the country.",
    "kitchen": "My mother is in the kitchen, and she is making dinner for all of us.",
    "computer": "I would like to buy a new computer, because the old one is very slow.",
    "children": "The children were playing in the garden until the sun went down.",
    "station": "Please tell me the way to the station, I do not want to miss my train.",
    "music": "We listened to music all night, and nobody wanted to go home.",
    "doctor": "The doctor told him to drink more water and to sleep eight hours.",
    "president": "The president will speak to the people on television this evening.",
    "family": "Every summer our family goes to a small house near the sea.",
    "question": "If you have a question, please wait until the end of the meeting.",
    "coffee": "She always has a cup of coffee before she starts to work.",
    "university": "He studied history at the university for more than five years.",
    "thank": "That is all for today, so thank you very much for listening.",
}


@pytest.fixture(scope="module")
def reference():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        WHISPER, attn_implementation="eager"
    )
    return model, transformers.AutoProcessor.from_pretrained(WHISPER)


@pytest.fixture(scope="module")
def cluster():
    pools = {"encoder": {"replicas": 2}, "prefill": {}, "decode": {"replicas": 2}}
    with local_cluster(WHISPER, pools=pools) as cluster:
        cluster.openai = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")
        yield cluster


@pytest.fixture(scope="module")
def long():
    samples = spoken(*SENTENCES.values(), pause=0.55)
    assert len(samples) > 70 * RATE
    return samples


@pytest.fixture(scope="module")
def short():
    return spoken(*list(SENTENCES.values())[:3])


def assert_whole(text):
    """A tiny model mishears some of a synthetic voice."""
    places = [text.lower().find(word) for word in SENTENCES]
    heard = [place for place in places if place >= 0]
    assert heard == sorted(heard) and len(heard) >= len(places) - 2, text
    assert min(places[0], places[-1]) >= 0, text


@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize(("voice", "translate"), [("en-us", False), ("de", False), ("de", True)])
def test_one_window_gives_transformers_tokens(
    cluster, reference, short, voice, translate, timestamps
):
    german = (
        "Guten Morgen, meine Damen und Herren. Ich habe heute keine Zeit, weil ich arbeiten muss."
    )
    samples = short if voice == "en-us" else spoken(german, voice=voice)
    model, processor = reference
    features = processor.feature_extractor(samples / 32768, sampling_rate=RATE, return_tensors="pt")
    task = "translate" if translate else "transcribe"
    expected = model.generate(
        **features, task=task, return_timestamps=timestamps, force_unique_generate_call=True
    )
    with Client(cluster.address) as client:
        transcript = client.transcribe(
            recording(samples), translate=translate, timestamps=timestamps
        )
    words = [token for token in expected[0].tolist() if token < model.config.eos_token_id]
    assert [token for segment in transcript.segments for token in segment.token_ids] == words
    assert transcript.language == voice[:2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rate", "layout"),
    [
        ("wav", 16_000, "mono"),
        ("mp3", 44_100, "stereo"),
        ("ipod", 22_050, "mono"),
        ("webm", 48_000, "stereo"),
        pytest.param("flac", 8_000, "stereo", marks=pytest.mark.slow),
        pytest.param("ogg", 24_000, "mono", marks=pytest.mark.slow),
    ],
)
def test_70_seconds_are_transcribed_from_start_to_end(cluster, long, kind, rate, layout):
    file = ("sound.bin", recording(long, kind, rate, layout))
    assert_whole(cluster.openai.audio.transcriptions.create(model="tiny", file=file).text)


def test_every_form_of_answer(cluster, long):
    def ask(**options):
        return cluster.openai.audio.transcriptions.create(
            model="tiny", file=("a.wav", recording(long)), language="en", **options
        )

    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    assert_whole(verbose.text)
    times = [time for segment in verbose.segments for time in (segment.start, segment.end)]
    assert (
        times == sorted(times)
        and times[0] < 1
        and verbose.duration - 2 < times[-1] <= verbose.duration + 0.01
    )
    stamp = r"00:0[01]:\d\d{}\d\d\d"
    srt, vtt = ask(response_format="srt"), ask(response_format="vtt")
    assert re.fullmatch(rf"(\d+\n{stamp} --> {stamp}\n.+\n\n)+".format(",", ","), srt)
    assert re.fullmatch(rf"WEBVTT\n\n({stamp} --> {stamp}\n.+\n\n)+".format(r"\.", r"\."), vtt)
    assert srt.count("-->") == len(verbose.segments) > 5
    *delta_layers, done = ask(stream=True)
    assert (
        "".join(event.delta for event in delta_layers)
        == done.text
        == ask(response_format="text").strip()
    )


def test_a_translation_a_prompt_and_silence(cluster, short):
    audio, file = cluster.openai.audio, ("a.wav", recording(short))
    assert "weather" in audio.translations.create(model="tiny", file=file).text
    shouted = audio.transcriptions.create(
        model="tiny", file=file, prompt="hello there how are you " * 99
    )
    assert "weather" in shouted.text
    silence = ("a.wav", recording(np.zeros(40 * RATE, np.int16)))
    assert audio.transcriptions.create(model="tiny", file=silence).text == ""


def verbose(cluster, samples, **options):
    file = ("a.wav", recording(samples))
    create = cluster.openai.audio.transcriptions.create
    return create(model="tiny", file=file, response_format="verbose_json", **options)


@pytest.mark.slow
def test_word_times_and_a_segments_figures_are_transformers(cluster, reference, short):
    reply = verbose(cluster, short, language="en-US", timestamp_granularities=["word", "segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(reply.to_dict())
    assert " ".join(word.word for word in reply.words) == reply.text

    model, processor = reference
    features = processor(
        short / 32768, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
    )
    options = {
        "language": "en",
        "force_unique_generate_call": True,
        "return_dict_in_generate": True,
    }
    timed = model.generate(**features, return_timestamps=True, output_scores=True, **options)
    scores = torch.cat(timed.scores).log_softmax(-1)
    chosen = scores.gather(1, timed.sequences[0, -len(scores) :, None])
    with torch.no_grad():
        at_start = model(features.input_features, decoder_input_ids=timed.sequences[:, :1]).logits
    no_speech = at_start[0, 0].softmax(-1)[
        processor.tokenizer.convert_tokens_to_ids("<|nocaptions|>")
    ]
    for segment in reply.segments:
        assert segment.avg_logprob == pytest.approx(chosen.mean().item(), abs=2e-3)
        assert segment.no_speech_prob == pytest.approx(no_speech.item(), rel=0.02)
        assert segment.compression_ratio == len(reply.text) / len(
            zlib.compress(reply.text.encode())
        )

    # Its times are each token's end, and its softmax is over all 30 s, so they agree only closely.
    aligned = model.generate(**features, return_token_timestamps=True, **options)
    tokens = processor.tokenizer.convert_ids_to_tokens(aligned["sequences"][0])
    ends = aligned["token_timestamps"][0].tolist()
    starts = [ends[at - 1] for at, token in enumerate(tokens) if token.startswith("Ġ")]
    errors = [min(abs(word.start - start) for start in starts) for word in reply.words]
    assert len(errors) > 35 and np.quantile(errors, 0.9) < 0.1, errors


def test_noise_has_no_text_and_does_not_decide_the_language(cluster, short):
    rumble = np.convolve(np.random.default_rng(0).normal(0, 60, 30 * RATE), np.ones(40), "same")
    noise = rumble.astype(np.int16)
    assert verbose(cluster, noise).text == ""
    reply = verbose(cluster, np.concatenate([noise, short]))
    assert (reply.language, reply.segments[0].start > 20) == ("en", True)


def hum_like(samples, level):
    """Four loud tones, with quiet between them in which speech is clear."""
    phases = 2 * np.pi * np.arange(len(samples)) / RATE
    return level * sum(np.sin(hertz * phases) for hertz in (400, 1000, 1700, 2800))


def realtime(cluster, samples, **options):
    chunk = api.AudioChunk(options=api.TranscribeRequest(**options), pcm=samples.tobytes())
    return [update for update in cluster.inference.TranscribeStream(iter([chunk])) if update.final]


def test_very_quiet_speech_is_transcribed_with_its_pauses(cluster):
    speech = spoken(SENTENCES["morning"], SENTENCES["weather"], pause=1)
    quiet = np.round(speech * (3 / speech.std())).astype(np.int16)  # 80 dB under full scale.
    text = verbose(cluster, quiet).text.lower()
    assert "morning" in text and "country" in text
    first, second = realtime(cluster, quiet)
    assert "morning" in first.text.lower() and "country" in second.text


def test_speech_under_a_louder_hum_is_transcribed(cluster):
    speech = spoken(SENTENCES["weather"])
    noisy = speech * (700 / speech.std()) + hum_like(speech, 2000)
    assert "country" in verbose(cluster, noisy.astype(np.int16), language="en").text


@pytest.mark.parametrize("timestamps", [False, True])
def test_noise_that_is_brief_or_uneven_has_no_text(cluster, timestamps):
    noise = np.random.default_rng(0).normal(0, 60, 29 * RATE)
    seconds = np.arange(len(noise)) / RATE
    for sound in (noise[: RATE // 2], noise * (seconds > 15), noise * (1 + 0.4 * np.sin(seconds))):
        file = recording(sound.astype(np.int16))
        request = api.TranscribeRequest(audio=file, language="en", timestamps=timestamps)
        assert cluster.inference.Transcribe(request).text == ""


@pytest.mark.slow
def test_a_window_that_reaches_the_token_limit_is_split():
    words = list(SENTENCES)[:5]
    speech = spoken(*map(SENTENCES.get, words), pause=0.4)
    with local_cluster(WHISPER, "epd", context_length=48) as own:
        request = api.TranscribeRequest(audio=recording(speech), word_timestamps=True)
        transcript = own.inference.Transcribe(request)
        heard_live = "".join(
            update.text for update in realtime(own, spoken(*map(SENTENCES.get, words), pause=0))
        )
    for text in (transcript.text, heard_live):
        assert "morning" in text.lower() and "garden" in text, text
    starts = [word.start_seconds for segment in transcript.segments for word in segment.words]
    assert starts == sorted(starts) and starts[-1] > len(speech) / RATE - 2


@pytest.mark.slow
def test_a_loop_is_tried_again_and_real_repetition_is_kept(cluster):
    speech = spoken("No, no, no.")
    options = {"language": "en", "prompt": "no, " * 80}  # The model goes on as this prompt does.
    create = partial(cluster.openai.audio.transcriptions.create, model="tiny", **options)
    *_, streamed = create(file=("a.wav", recording(speech)), stream=True)
    heard_live = "".join(update.text for update in realtime(cluster, speech, **options))
    assert streamed.text.lower().count("no") == heard_live.lower().count("no") == 3
    [segment] = verbose(cluster, spoken("go " * 9, pause=0), language="en").segments
    assert 4 <= segment.text.lower().count("go") <= 12

    thanks = recording(spoken(*["Thank you very much."] * 12, pause=0.4))
    text = cluster.inference.Transcribe(api.TranscribeRequest(audio=thanks, language="en")).text
    assert text.count("Thank you very much") == 12


def test_a_windows_own_passes_are_no_reuse(cluster):
    speech = recording(spoken("Nobody has said this here before."))
    request = api.TranscribeRequest(audio=speech, word_timestamps=True)
    before = cluster.metric("reused_units_total")
    usage = cluster.inference.Transcribe(request).usage
    assert (usage.media_units, usage.encoded_units, usage.cached_tokens) == (1, 1, 0)
    assert cluster.metric("reused_units_total") == before
    usage = cluster.inference.Transcribe(request).usage
    assert (usage.media_units, usage.encoded_units) == (1, 0)
    assert cluster.metric("reused_units_total") == before + 1


def test_a_prompt_cannot_write_a_timestamp(cluster):
    def prompt_tokens(prompt):
        request = api.TranscribeRequest(audio=recording(spoken("Good morning.")), prompt=prompt)
        return cluster.inference.Transcribe(request).usage.prompt_tokens

    assert prompt_tokens("a<|1.00|>") > prompt_tokens("a") + 1


def test_realtime_gives_partial_text_before_the_sound_ends(cluster):
    pcm, heard = (
        spoken(*list(SENTENCES.values())[:2], pause=1).repeat(2).tobytes(),
        threading.Event(),
    )

    def chunks():
        yield api.AudioChunk(sample_rate=2 * RATE, pcm=pcm[: 10 * RATE + 1])
        assert heard.wait(60)
        yield from (
            api.AudioChunk(pcm=pcm[at : at + 999]) for at in range(10 * RATE + 1, len(pcm), 999)
        )

    updates = []
    for update in cluster.inference.TranscribeStream(chunks()):
        updates.append(update)
        heard.set()
    finals = [update for update in updates if update.final]
    assert not updates[0].final and "morning" in updates[0].text.lower()
    assert "morning" in finals[0].text and "country" in finals[-1].text, finals
    assert finals[0].end_seconds <= finals[-1].start_seconds


def test_bad_requests_and_other_tasks_are_refused_by_name(cluster, short):
    wav = recording(short)
    for file, fields, cause in [
        (b"<html>", {}, "file: not audio"),
        (b"", {}, "empty"),
        (wav[:44], {}, "truncated"),
        (wav, {"language": "elvish"}, "language: must be one of"),
        (wav, {"timestamp_granularities[]": ["word", "segment"]}, "timestamp_granularities"),
        (wav, {"temperature": "nan"}, "temperature"),
        (wav, {"chunking_strategy": "auto"}, "chunking_strategy: is not supported"),
    ]:
        response = httpx.post(
            f"{cluster.url}/v1/audio/transcriptions", data=fields, files={"file": file}
        )
        assert response.status_code == 400 and cause in response.text
    assert httpx.post(f"{cluster.url}/v1/audio/transcriptions", json={}).status_code == 400
    with pytest.raises(grpc.RpcError, match="lacks the task generate; it has transcription"):
        cluster.generate(question("Go"))


def test_a_transcript_is_the_same_colocated_chunked_preempted_and_after_a_loss(cluster, short):
    request = api.TranscribeRequest(
        audio=recording(short), word_timestamps=True, prompt="Hello. " * 20
    )
    with cluster.losing_a_decoder(after=10):
        resumed = cluster.inference.Transcribe(request)
    with local_cluster(WHISPER, "epd", prefill_tokens=23) as own:
        with own.preempting(every=25):
            assert own.inference.Transcribe(request).segments == resumed.segments
        assert own.inference.Transcribe(request).segments == resumed.segments


def test_a_recording_goes_on_from_where_its_encoder_was_lost(long, monkeypatch):
    file, asked = recording(long, "flac"), []

    async def windows(self, threads, real=SpooledRecording.windows):
        asked.append(self._request.skipped_windows)
        async for samples in real(self, threads):
            yield samples
            if len(asked) == 1:
                [replica] = (
                    r for r in own.launcher.replicas if r.status().load.encoder.files_pending
                )
                await replica.stop(drain=False)

    pools = {"encoder": {"replicas": 2}, "lm": {}}
    with local_cluster(WHISPER, pools=pools) as own:
        request = api.TranscribeRequest(audio=file, language="en")
        expected = own.inference.Transcribe(request)
        monkeypatch.setattr(SpooledRecording, "windows", windows)
        monkeypatch.setattr(recordings, "MEMORY_BYTES", 1)
        assert own.inference.Transcribe(request).segments == expected.segments
    assert asked == [0, 1]
