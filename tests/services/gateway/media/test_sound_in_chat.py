"""Sound as a part of a chat, as OpenAI's client and ours send it."""

import base64

import grpc
import openai
import pytest

from support import tiny
from support.cluster import chat, local_cluster, tokens_of
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.models.registry import open_model

SOUND = tiny.sound(1, 1.5)


@pytest.fixture(scope="module")
def cluster(architecture):
    with local_cluster(architecture("qwen2_audio")[0]) as cluster:
        yield cluster


def ask(cluster, part):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    return client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, temperature=0
    )


def input_audio(file):
    data = base64.b64encode(file).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def test_every_way_of_sending_it_gives_one_answer_and_encodes_once(cluster):
    first = cluster.generate(chat([("user", [SOUND, "What?"])]))
    assert first.usage.encoded_units == 1
    file, before = tiny.to_wav(SOUND), cluster.gauge("units_encoded")
    [encoded] = cluster.inference.Encode(
        api.EncodeRequest(content=[api.Part(audio=api.Audio(data=file))])
    ).media
    urls = f"data:audio/wav;base64,{base64.b64encode(file).decode()}", encoded.handle
    for part in (
        input_audio(file),
        *({"type": "audio_url", "audio_url": {"url": url}} for url in urls),
    ):
        assert ask(cluster, part).choices[0].message.content == first.choices[0].text
    assert cluster.gauge("units_encoded") == before
    assert tokens_of(
        cluster.generate(chat([("user", [tiny.sound(2, 1.5), "What?"])]))
    ) != tokens_of(first)


def test_more_than_a_window_is_heard_whole(cluster):
    [media] = cluster.generate(chat([("user", [tiny.sound(3, 40)])], max_tokens=1)).media
    assert (media.units, media.tokens) == (2, 40 * 25)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"words", "not audio"),
        (tiny.to_wav(SOUND[:100]), "may last 0.1 to"),
        (tiny.to_wav(SOUND.repeat(60)), "2250 tokens"),
    ],
    ids=["damaged", "short", "long"],
)
def test_a_bad_file_is_refused_by_its_cause(cluster, file, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(cluster, input_audio(file))


def test_each_model_names_what_it_takes(cluster, shared_cluster):
    with pytest.raises(grpc.RpcError, match="takes only text and audio"):
        cluster.generate(chat([("user", [tiny.picture(1)])]))
    with pytest.raises(grpc.RpcError, match="takes only text and image"):
        shared_cluster.generate(chat([("user", [SOUND])]))


@pytest.mark.parametrize("name", ["qwen2_audio", "gemma4 with shared KV"])
def test_a_sounds_tokens_are_the_processors_at_any_length(architecture, name):
    folder, reference = architecture(name)
    processor = open_model(str(folder)).processor
    for samples in (1600, 1601, 1919, 1920, 1921, 2081, 2240, 2241, 2561, 480_000):
        plan = processor.plan(MediaMetadata(Modality.AUDIO, 0, 0, samples), ProcessingOptions())
        tokens = reference.inputs([("user", [tiny.sound(0, 30)[:samples]])])["input_ids"]
        assert plan.tokens == (tokens == reference.model.config.audio_token_id).sum(), samples
