"""Encode, its handles, and media options."""

import base64
from pathlib import Path

import httpx
import pytest
import torch

from support.cluster import local_cluster, question, tokens_of
from support.reference import assert_matches
from support.tiny import TILE, UNIT_TOKENS, picture, to_bytes
from triptych import AsyncClient, Client, InvalidRequestError, MediaNotFoundError, image
from triptych.runners.interface.media import MediaMetadata, Modality
from triptych.services.gateway.media.handles import Handle

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def test_embeddings_are_the_towers_and_a_handle_stands_for_its_file(cluster, reference):
    with Client(cluster.address) as client:
        [handle] = client.encode([photo := picture(200)], embeddings=True)
        response = client.generate([image(handle.url), "Go"], **GREEDY)
    pixels = reference.inputs([("user", [photo])])["pixel_values"]
    expected = reference.model.get_image_features(pixels).pooler_output
    ours = torch.stack([torch.tensor(unit) for unit in handle.embeddings])
    torch.testing.assert_close(ours, torch.cat(list(expected)).view_as(ours), atol=1e-3, rtol=1e-3)
    assert (response.usage.encoded_units, response.media) == (0, [handle.info])
    assert tokens_of(response) == tokens_of(cluster.generate(question(photo, "Go")))


def test_a_handle_works_on_another_gateway_and_only_within_its_salt(vision_model, tmp_path):
    with local_cluster(vision_model, ec=f"file://{tmp_path}") as first:
        url = "data:;base64," + base64.b64encode(to_bytes(picture(1))).decode()
        body = {"content": [{"type": "image_url", "image_url": url}], "cache_salt": "mine"}
        [encoded] = httpx.post(f"{first.url}/encode", json=body).json()["media"]
    with local_cluster(vision_model, ec=f"file://{tmp_path}") as second:
        content = [{"type": "image_url", "image_url": {"url": encoded["handle"]}}]
        for salt, status in (("mine", 200), ("yours", 404), ("", 404)):
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2}
            response = httpx.post(
                f"{second.url}/v1/chat/completions", json=body | {"cache_salt": salt}
            )
            assert response.status_code == status
        assert response.json()["error"]["missing_media"] == [0]
        assert second.metric("encoded_units_total") == 0


async def test_after_eviction_the_client_sends_only_what_is_missing(
    vision_model, cluster, tmp_path
):
    photos = [picture(seed) for seed in range(3)]
    with local_cluster(vision_model, ec=f"file://{tmp_path}") as own, Client(own.address) as client:
        lost = client.encode(photos[::2])
        for entry in [path for path in tmp_path.rglob("*") if path.is_file()]:
            entry.unlink()
        handles = [lost[0], *client.encode([photos[1]]), lost[1]]
        with pytest.raises(MediaNotFoundError) as caught:
            client.generate([image(handle.url) for handle in handles])
        assert caught.value.missing == [0, 2]
        files = own.metric("media_files_total")
        async with AsyncClient(own.address) as waiting:
            pieces = [piece async for piece in waiting.stream([*handles, "Go"], **GREEDY)]
        assert own.metric("media_files_total") == files + 2
    answer = [token for piece in pieces for token in tokens_of(piece)]
    assert answer == tokens_of(cluster.generate(question(*photos, "Go")))


def test_a_forged_handle_fails_alone(cluster):
    with Client(cluster.address) as client:
        real = Handle.parse(client.encode([picture(1)])[0].url)
        changes = [
            {"facts": MediaMetadata(Modality.IMAGE, 10**9, 10**9)},
            {"facts": MediaMetadata(Modality.IMAGE, -4, -4)},
            {"facts": MediaMetadata(Modality.VIDEO, 4, 4, 10**12, 1)},
            {"digests": real.digests[1:]},
        ]
        for text in [
            "triptych:1:AAAA",
            "triptych:9:",
            *(real.model_copy(update=c).serialize() for c in changes),
        ]:
            with pytest.raises(InvalidRequestError):
                client.generate(image(text))


def test_a_handle_of_the_first_format_is_read():
    handle = Handle.parse(Path(__file__).with_name("version-1.handle").read_text().strip())
    assert (handle.facts, handle.size, handle.digests) == (
        MediaMetadata(Modality.IMAGE, 100, 60),
        (48, 48),
        (bytes(range(32)),),
    )
    assert handle.options.low_detail


def test_media_options_are_the_processors_and_the_answer_gives_sizes(cluster, reference):
    turns = [("user", [photo := picture(5, 200, 90), "Go"])]
    with Client(cluster.address) as client:
        options = GREEDY | {"logprobs": True, "ignore_eos": False}
        response = client.generate(
            [photo, "Go"], media_options={"longest_edge": 2 * TILE}, **options
        )
        bounded = client.generate(
            [photo, "Go"], media_options={"max_pixels": 3 * TILE**2}, **options
        )
    assert_matches(
        response, reference.greedy(turns, 12, processing={"size": {"longest_edge": 2 * TILE}})
    )
    [info] = response.media
    assert (info.width, info.height, info.units, info.tokens) == (
        2 * TILE,
        TILE,
        3,
        3 * UNIT_TOKENS,
    )
    assert bounded.choices == response.choices


def test_the_operators_defaults_and_caps_hold(vision_model):
    url = "data:;base64," + base64.b64encode(to_bytes(picture(1, 90, 90))).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
    settings = {"media": {"longest_edge": TILE}, "limits": {"processed_pixels": 4 * TILE**2}}
    with local_cluster(vision_model, **settings) as own:

        def ask(**options):
            body = {"messages": messages, "max_tokens": 1, "mm_processor_kwargs": options}
            reply = httpx.post(f"{own.url}/v1/chat/completions", json=body).json()
            return (
                reply.get("error", {}).get("param")
                or reply["usage"]["prompt_tokens_details"]["media"][0]["units"]
            )

        assert [ask(), ask(size={"longest_edge": 2 * TILE})] == [1, 5]
        assert ask(size={"longest_edge": 2 * TILE}, do_image_splitting=False) == 1
        assert ask(size={"longest_edge": 3 * TILE}) == "longest_edge"
        assert [ask(min_pixels=9), ask(max_pixels=0)] == ["min_pixels", "max_pixels"]
        assert ask(colour=1) == "mm_processor_kwargs.colour"
