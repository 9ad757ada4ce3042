"""Pictures, pages and texts through tiny dual encoders, by every way in."""

import asyncio
import base64
import json

import httpx
import numpy as np
import openai
import pytest
from PIL import Image
from typer.testing import CliRunner

import triptych
from support import batches, tiny
from support.cluster import eventually, local_cluster, paused
from support.documents import data_url, pdf, text_at, tiff
from support.dual_encoders import CONTEXT, WRITERS, DualReference
from triptych import AsyncClient, Client, InvalidRequestError
from triptych.services.cli import batch_folder
from triptych.services.cli.main import app

PICTURES = [tiny.picture(0), tiny.picture(1, 31, 90), tiny.picture(2, 1, 1)]
FILES = [tiny.to_bytes(picture) for picture in PICTURES]
URLS = [data_url(file, "image/png") for file in FILES]
BOOK = pdf(*(text_at(30 * number, 20, 40, str(number)) for number in range(3)))
TEXTS = ["A Red rocket!", "b/w  <photo>, né 2", "word " * 50]
CANONICAL = ["a red rocket", "bw photo né 2", "word " * 50]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return DualReference(WRITERS["siglip"](tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="module")
def siglip_cluster(reference, tmp_path_factory):
    state = str(tmp_path_factory.mktemp("state"))
    with local_cluster(reference.folder, limits={"media": 16}, state=state) as cluster:
        yield cluster


@pytest.fixture
def cluster(siglip_cluster):
    yield siglip_cluster
    siglip_cluster.assert_idle()


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def post(cluster, **body):
    return httpx.post(f"{cluster.url}/v1/embeddings", json=body, timeout=60).json()


def rows(reply):
    return np.array([each["embedding"] for each in reply["data"]], np.float32)


def chat(*content):
    return [{"role": "user", "content": list(content)}]


def picture_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("name", ["clip", "siglip2", "naflex"])
def test_pictures_and_texts_are_prepared_as_transformers_does(tmp_path, name):
    reference = DualReference(WRITERS[name](tmp_path))
    with local_cluster(tmp_path) as cluster, Client(cluster.address) as client:
        assert_close(client.embed(FILES), reference.of_pictures(PICTURES))
        lowered = [text.lower() for text in TEXTS]
        assert_close(client.embed(TEXTS, truncate=True), reference.of_texts(lowered))
        if name == "clip":  # Were this the end token, the text would be pooled there.
            assert not np.allclose(*client.embed(["a<|endoftext|> b", "a"]), atol=1e-3)
        if name == "naflex":
            larger = client.embed(FILES, media_options={"max_pixels": 16 * 100})
            assert_close(larger, reference.of_pictures(PICTURES, max_num_patches=100))


def test_siglips_texts_are_canonical_and_padded(client, reference):
    assert_close(client.embed(TEXTS, truncate=True), reference.of_texts(CANONICAL))
    assert_close(client.embed("?!"), reference.of_ids([[1] * CONTEXT]))
    with pytest.raises(InvalidRequestError, match=f"length of {CONTEXT}"):
        client.embed(TEXTS)


def test_jinas_items_keep_their_order(cluster, reference):
    bare = base64.b64encode(FILES[1]).decode()
    items = [{"image": URLS[0]}, {"text": TEXTS[0]}, {"image": bare}, TEXTS[1]]
    create = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused").embeddings.create
    reply = create(model="tiny", input=items).model_dump()
    pictures = reference.of_pictures(PICTURES)
    texts = reference.of_texts(CANONICAL)
    assert_close(rows(reply), [pictures[0], texts[0], pictures[1], texts[1]])
    assert reply["usage"]["prompt_tokens"] == 2 * 36 + 2 * CONTEXT
    short = rows(post(cluster, input=items[0], dimensions=8))
    assert_close(short, pictures[:1, :8] / np.linalg.norm(pictures[0, :8]))


def test_vllms_conversations(cluster, reference):
    seen = chat(picture_part(URLS[0]), {"type": "text", "text": ""})
    said = [{"role": "user", "content": TEXTS[0]}]
    expected = [*reference.of_pictures(PICTURES[:1]), *reference.of_texts(CANONICAL[:1])]
    for field in ("messages", "input"):
        assert_close(rows(post(cluster, **{field: seen})), expected[:1])
        assert_close(rows(post(cluster, **{field: [seen, said]})), expected)


def test_each_page_has_a_vector_that_says_where_it_is_from(cluster, client, reference):
    fax = tiff(PICTURES[0].copy(), PICTURES[1].copy())
    items = [{"text": "a"}, {"pdf": data_url(BOOK)}, {"image": data_url(fax)}]
    reply = post(cluster, input=items)
    places = [(each["index"], each.get("page")) for each in reply["data"]]
    assert places == [(0, None), (1, 1), (1, 2), (1, 3), (2, 1), (2, 2)]
    assert len(np.unique(rows(reply), axis=0)) == 6
    assert_close(rows(reply)[4:], reference.of_pictures(PICTURES[:2]))
    chosen = client.embed_pages([FILES[0], BOOK], media_options={"pages": "3,1"})
    assert [(each.index, each.page) for each in chosen] == [(0, 1), (1, 3), (1, 1)]
    assert np.array_equal([each.values for each in chosen[1:]], rows(reply)[[3, 1]])
    assert np.array_equal(client.embed(BOOK), rows(reply)[1:4])
    with pytest.raises(ValueError, match="call embed_pages"):
        client.embed([BOOK, "a"])


def test_the_client_takes_every_kind_of_source(cluster, client, reference, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILES[0])
    turn = [triptych.message("user", FILES[0])]
    sources = [path, FILES[0], PICTURES[0], triptych.image(URLS[0]), [path], turn]
    expected = reference.of_pictures(PICTURES[:1])
    assert_close(client.embed(iter(sources)), expected.repeat(len(sources), 0))
    for source in sources[:4]:
        assert_close(client.embed(source), expected)

    async def embed():
        async with AsyncClient(cluster.address) as other:
            return await other.embed(path), await other.embed_pages(path)

    matrix, [page] = asyncio.run(embed())
    assert_close([*matrix, page.values], expected.repeat(2, 0))


def test_a_picture_is_encoded_once_for_each_cache_salt(cluster, client):
    def encoded(*files, **options):
        before = cluster.metric("encoded_units_total")
        client.embed(files, **options)
        return cluster.metric("encoded_units_total") - before

    picture = tiny.picture(7)
    assert encoded(picture, picture) == 1
    assert encoded(picture, tiny.to_bytes(picture, "BMP"), tiny.picture(8)) == 1
    assert encoded(picture, cache_salt="other") == 1
    assert encoded(tiff(tiny.picture(9), tiny.picture(10), tiny.picture(7))) == 2


def test_pictures_of_several_requests_share_a_batch(cluster, client, reference, monkeypatch):
    service = cluster.service("encoder")
    sizes = []

    def encode(units, adapter, real=service.runner.encode):
        sizes.append(len(units))
        if len(sizes) == 1:
            eventually(lambda: len(service._lane.queue) + len(units) == 6)
        return real(units, adapter)

    async def embed():
        async with AsyncClient(cluster.address) as other:
            return await asyncio.gather(*(other.embed(pictures[n : n + 2]) for n in (0, 2, 4)))

    monkeypatch.setattr(service.runner, "encode", encode)
    pictures = [tiny.picture(seed) for seed in range(20, 26)]
    assert_close(np.concatenate(asyncio.run(embed())), reference.of_pictures(pictures))
    assert len(sizes) <= 2


def test_untidy_pictures_give_the_vectors_of_clean_ones(client):
    picture = PICTURES[0]
    turned = Image.Exif()
    turned[0x0112] = 6
    sideways = tiny.to_bytes(picture.rotate(90, expand=True), exif=turned)
    see_through = Image.new("RGBA", (120, 60))
    see_through.paste(picture)
    on_white = Image.new("RGB", (120, 60), "white")
    on_white.paste(picture)
    grey = picture.convert("L")
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    untidy = [sideways, see_through, deep, tiny.to_bytes(picture, "WEBP", lossless=True)]
    clean = [picture, on_white, grey.convert("RGB"), picture]
    assert np.array_equal(client.embed(untidy, cache_salt="untidy"), client.embed(clean))


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({"input": ["a", {"image": data_url(FILES[0][:200])}]}, "input[1]", "truncated"),
        ({"input": {"image": data_url(b"<html>")}}, "input[0]", "not an image"),
        ({"input": {"image": URLS[0], "text": "a"}}, "input[0]", "one picture or one text"),
        ({"input": {"image": "triptych:abc"}}, "input[0]", "no handles"),
        ({"input": [{"image": URLS[2]}] * 17}, "input", "limits.media"),
        ({"input": ["a", {}]}, "input[1]", "not empty"),
        ({"input": [{"picture": "a"}]}, "input[0].picture", "not supported"),
        ({"input": "a", "mm_processor_kwargs": {"max_pixels": 9}}, "max_pixels", "not an option"),
        ({"input": "a", "messages": chat()}, "messages", "cannot be used with input"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens", "must be true"),
        ({"messages": chat(*map(picture_part, URLS))}, "messages", "one picture or one text"),
        ({"messages": chat()}, "messages", "must not be empty"),
        ({"messages": chat({"type": "picture"})}, "messages[0].content[0].type", "image_url"),
        (
            {"messages": chat({"type": "video_url", "video_url": URLS[0]})},
            "messages[0].content[0]",
            "takes only text and image",
        ),
        ({}, "input", "required"),
    ],
)
def test_a_bad_input_is_named(cluster, body, field, cause):
    error = post(cluster, **body)["error"]
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert cause in error["message"]


def test_a_batch_job_embeds_uploaded_files(cluster, reference):
    client = batches.client_of(cluster)
    upload = client.files.create(file=("a.png", FILES[1]), purpose="vision")
    stored = {"content": [{"type": "file", "file": {"file_id": upload.id}}]}
    row = batches.row("a", "/v1/embeddings", model="tiny", input=[{"image": URLS[0]}, stored])
    batch = batches.ended(client, batches.submit(client, [row], "/v1/embeddings"))
    [record] = batches.records(client, batch.output_file_id)
    assert_close(rows(record["response"]["body"]), reference.of_pictures(PICTURES[:2]))


def test_triptych_batch_embeds_a_folder_or_a_file_of_requests(
    cluster, client, tmp_path, monkeypatch
):
    def run(source, out, *flags):
        arguments = ("batch", source, tmp_path / out, "--address", cluster.address, *flags)
        return CliRunner().invoke(app, list(map(str, arguments)))

    monkeypatch.setattr(batch_folder, "interrupt_on_signals", lambda: None)
    (folder := tmp_path / "in").mkdir()
    for name, data in {"a.png": FILES[0], "b.pdf": BOOK, "cut.png": FILES[0][:200]}.items():
        (folder / name).write_bytes(data)
    assert run(folder, "out").exit_code == 1
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*.json"))]
    assert [result["file"] for result in results] == ["a.png", "b.pdf"]
    vectors = [page["embedding"] for result in results for page in result["pages"]]
    assert_close(vectors, [*client.embed(FILES[0]), *client.embed(BOOK)])
    assert "takes no --prompt" in str(run(folder, "other", "--prompt", "Hi").exception)

    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": {"image": URLS[0]}}}
    (requests := tmp_path / "requests.jsonl").write_text(json.dumps(line))
    assert run(requests, "answers.jsonl").exit_code == 0
    record = json.loads((tmp_path / "answers.jsonl").read_text())
    assert_close(rows(record["response"]["body"]), vectors[:1])


@pytest.mark.slow
def test_a_request_outlives_the_encoder_that_holds_its_pictures(reference):
    async def embed(cluster):
        async with AsyncClient(cluster.address) as client:
            with paused(cluster.service("encoder").runner, "encode") as entered:
                call = asyncio.create_task(client.embed(pictures))
                await asyncio.to_thread(eventually, entered.is_set)
                killed = asyncio.create_task(asyncio.to_thread(cluster.kill, "encoder"))
                vectors = await call
            await killed
            return vectors

    pictures = [tiny.picture(seed) for seed in range(12)]
    with local_cluster(reference.folder, encoders=2) as cluster:
        assert_close(asyncio.run(embed(cluster)), reference.of_pictures(pictures))


def test_a_text_scores_pictures_and_their_best_page_by_cosine(client):
    [query] = client.embed(TEXTS[0])
    cosines = [*(client.embed(FILES) @ query), max(client.embed(BOOK) @ query)]
    assert_close(client.score(TEXTS[0], [*FILES, BOOK]).scores, cosines)
    with pytest.raises(InvalidRequestError, match=r"documents\[0\].*one picture or one text"):
        client.rerank(TEXTS[0], [[FILES[0], "a caption"]])
