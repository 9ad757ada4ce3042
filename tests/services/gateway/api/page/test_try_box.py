"""The status page's box for trying a model, in a real browser."""

import base64
import io

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from support import documents, dual_encoders, lm_pooling, recordings, retrieval
from support.cluster import local_cluster, paused, question
from support.heic import heic
from support.processes import WHISPER, free_ports
from support.status_page import MARKUP, choose, press, shown_picture
from support.tiny import TEXT_TEMPLATE, picture, sound, to_bytes, to_wav
from triptych.protos.v1 import inference_pb2 as api

TEXTS = ["one text", MARKUP, "and quite another"]
USER = [("authorization", "Bearer user")]


def results(page):
    rows = [row.locator("> *").all_text_contents() for row in page.locator(".result").all()]
    return [text for text, _ in rows], [float(score) for _, score in rows]


def test_a_text_only_model_is_offered_no_picture(page, text_cluster):
    page.goto(text_cluster.url)
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("input[type=file]")).to_be_hidden()
    expect(page.get_by_label("Low detail")).to_be_hidden()
    assert "picture" not in page.get_by_label("Question").input_value()
    assert httpx.post(f"{text_cluster.url}/preview", content=to_bytes(picture(1))).is_client_error


def test_an_answer_runs_to_the_contexts_end_and_says_so(page, text_cluster):
    page.goto(text_cluster.url)
    whole = text_cluster.generate(question("Go on.", max_tokens=None, ignore_eos=False))
    tokens = whole.usage.completion_tokens
    assert tokens > 128
    page.get_by_label("Question").fill("Go on.")
    assert press(page, "Ask") == whole.choices[0].text.strip()
    expect(page.locator("#note")).to_contain_text(f"Cut off at {tokens} tokens")


def test_the_first_click_ends_soon_and_the_limit_can_be_changed(page, cluster):
    page.goto(cluster.url)
    assert "picture" not in page.get_by_label("Question").input_value()  # None is chosen yet.
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Ask")
    assert sent.value.post_data_json["max_tokens"] == 256
    page.get_by_label("Max tokens").fill("3")
    press(page, "Ask")
    expect(page.locator("#note")).to_contain_text("Cut off at 3 tokens. For more, raise")


def test_another_file_or_none_stops_the_run_and_clears_what_it_showed(page, cluster):
    answer = page.locator("#answer")
    note = page.locator("#note")
    page.goto(cluster.url)
    page.get_by_label("Max tokens").fill("8")
    choose(page, "cat.png", to_bytes(picture(91)))
    assert press(page, "Ask")
    choose(page, "notes.png", b"some words")
    expect(answer).to_be_empty()
    expect(note).to_be_empty()
    press(page, "Ask")
    expect(note).to_contain_text("notes.png: ")
    expect(note).not_to_contain_text("messages")

    choose(page, "rocket.png", to_bytes(picture(92)))
    expect(note).to_be_empty()
    with paused(cluster.service("prefill").runner, "step") as entered:
        page.get_by_role("button", name="Ask").click()
        assert entered.wait(60)
        page.get_by_role("button", name="Remove").click()
        expect(page.locator(".request").first).to_contain_text("cancelled")
    for gone in ("#preview", "#remove", "#stop", "#answer", "#note"):
        expect(page.locator(gone)).to_be_hidden()
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Ask")
    [message] = sent.value.post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["text"]


def test_stop_cancels_the_request(page, text_cluster):
    page.goto(text_cluster.url)
    with paused(text_cluster.service("lm").runner, "step") as entered:
        page.get_by_role("button", name="Ask").click()
        assert entered.wait(60)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#note")).to_have_text("Stopped.")
        expect(page.locator(".request").first).to_contain_text("cancelled")
    assert press(page, "Ask")


def test_files_that_a_browser_cannot_show_have_previews(page, cluster):
    red, blue = (Image.new("RGB", (1024, 256), colour) for colour in ("red", "blue"))
    red_page = "1 0 0 rg 0 0 512 128 re f"
    files = {
        "scan.tiff": (documents.tiff(red, blue), "The first of 2 pages."),
        "paper.pdf": (documents.pdf(red_page, "", "", size=(512, 128)), "The first of 3 pages."),
        "phone.heic": (heic(red), ""),
    }
    page.goto(cluster.url)
    for name, (data, caption) in files.items():
        choose(page, name, data)
        jpeg = Image.open(io.BytesIO(base64.b64decode(shown_picture(page).partition(",")[2])))
        assert jpeg.size == (512, 128)
        assert np.allclose(jpeg, (255, 0, 0), atol=8)
        expect(page.locator("#preview")).to_have_text(caption)


def test_it_embeds_turns_stale_when_the_server_stops_and_fits_the_next_model(page, tmp_path):
    embedder, reranker, [port] = tmp_path / "embedder", tmp_path / "reranker", free_ports(1)
    retrieval.write_decoder(embedder)
    retrieval.unigram_tokenizer().save_pretrained(reranker)
    retrieval.write_encoder(reranker, "XLMRoberta", "ForSequenceClassification", type_vocab_size=1)
    with local_cluster(embedder, http_port=port) as cluster:
        page.goto(cluster.url)
        page.get_by_label("Texts").fill("\n\n".join(TEXTS))
        expect(page.locator("#try :is(input, textarea):visible")).to_have_count(1)
        assert "48 dimensions" in press(page, "Embed")
        data = httpx.post(f"{cluster.url}/v1/embeddings", json={"input": TEXTS}).json()["data"]
        vectors = np.array([row["embedding"] for row in data])
        assert results(page) == (TEXTS, pytest.approx(vectors @ vectors[0], abs=1e-3))
        expect(page.locator("#figures .faint")).to_have_text(
            ["Requests running", "Units to encode"]
        )
    expect(page.locator("#state")).to_contain_text("stale")
    press(page, "Embed")
    expect(page.locator("#note")).to_contain_text("connection to the gateway failed")

    with local_cluster(reranker, http_port=port):
        expect(page.locator("#state")).to_have_text("ready")
        page.get_by_label("Query").fill("which?")
        page.get_by_label("Documents").fill("\n".join(TEXTS))
        press(page, "Rank")
    scores = 1 / (1 + np.exp(-retrieval.pair_logits(reranker, "which?", TEXTS)[0]))
    order = np.argsort(-scores)
    assert results(page) == ([TEXTS[i] for i in order], pytest.approx(scores[order], abs=1e-3))


def test_it_transcribes_for_a_user_who_has_no_admin_key(page, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    with local_cluster(WHISPER, "epd") as cluster:
        page.goto(cluster.url)
        expect(page.locator("#state")).to_contain_text("TRIPTYCH_ADMIN_KEY")
        page.get_by_label("API key").fill("user")
        expect(page.get_by_label("Question")).to_be_hidden()
        choose(page, "talk.wav", talk := to_wav(recordings.spoken("Good morning to you all.")))
        expect(page.locator("#preview audio")).to_be_visible()
        heard = cluster.inference.Transcribe(api.TranscribeRequest(audio=talk), metadata=USER).text
        assert heard and press(page, "Transcribe") == heard
        choose(page, "silence.wav", to_wav(np.zeros(16_000, np.int16)))
        assert not press(page, "Transcribe")
        expect(page.locator("#note")).to_have_text("No speech was found.")


@pytest.mark.slow
def test_a_chat_takes_the_sound_and_video_that_its_model_does(page, architecture):
    folder, _ = architecture("gemma4 with shared KV")
    files = {
        "sound.wav": (to_wav(sound(1, 1)), "audio/wav", "audio"),
        "clip.mov": (recordings.clip([picture(i) for i in range(4)]), "video/quicktime", "video"),
    }
    with local_cluster(folder, "epd") as cluster:
        page.goto(cluster.url)
        expect(page.get_by_label("Picture, PDF, video or recording")).to_be_visible()
        for name, (data, media_type, kind) in files.items():
            choose(page, name, data, media_type)
            page.get_by_label("Question").fill("What?")
            page.get_by_label("Max tokens").clear()
            same = question("What?", max_tokens=None, ignore_eos=False)
            same.messages[0].content.insert(0, api.Part(**{kind: {"data": data}}))
            assert press(page, "Ask") == cluster.generate(same).choices[0].text.strip()
        expect(page.locator("#preview")).to_contain_text("This browser cannot play the file")


@pytest.mark.slow
def test_reasoning_is_shown_apart_from_the_answer(page, text_model):
    template = TEXT_TEMPLATE.replace("assistant:", "assistant:<think>") + "{# </think> #}"
    with local_cluster(text_model, "epd", context_length=100, chat_template=template) as cluster:
        [choice] = cluster.generate(question("Why?", max_tokens=None, ignore_eos=False)).choices
        page.goto(cluster.url)
        page.get_by_label("Question").fill("Why?")
        assert press(page, "Ask") == choice.text.strip()
        assert page.locator("#reasoning").text_content().strip() == choice.reasoning.strip() != ""


def picture_item(data):
    return {"image": base64.b64encode(data).decode()}


def test_a_picture_embedder_compares_each_text_with_the_file(page, tmp_path):
    dual_encoders.write_siglip(tmp_path)
    photo = to_bytes(picture(1))
    with local_cluster(tmp_path) as cluster:
        page.goto(cluster.url)
        choose(page, "photo.png", photo)
        expect(page.get_by_label("Max tokens")).to_be_hidden()
        page.get_by_label("Texts").fill("a cat\na rocket")
        assert "The picture's vector" in press(page, "Embed")
        body = {"input": [picture_item(photo), "a cat", "a rocket"]}
        data = httpx.post(f"{cluster.url}/v1/embeddings", json=body).json()["data"]
        vectors = retrieval.unit_length(np.array([row["embedding"] for row in data]))
        cosines = pytest.approx(vectors[1:] @ vectors[0], abs=1e-3)
        assert results(page) == (["a cat", "a rocket"], cosines)

        choose(page, "paper.pdf", documents.pdf("", ""))
        assert "The first page's vector" in press(page, "Embed")
        page.get_by_label("Texts").fill("a cat\n" + "long " * 40)
        press(page, "Embed")
        expect(page.locator("#note")).to_contain_text("“long long long long long long …”: ")
        page.get_by_label("Texts").fill("a cat")
        choose(page, "notes.png", b"some words")
        press(page, "Embed")
        expect(page.locator("#note")).to_contain_text("notes.png: not an image")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "button"),
    [(lm_pooling.write_vision_reranker, "Rank"), (lm_pooling.write_colqwen2, "Embed")],
)
def test_a_language_model_that_scores_pictures_gives_the_scores_of_its_api(
    page, tmp_path, write, button
):
    """The reranker could also chat, and the embedder has a vector for each token."""
    write(tmp_path)
    photo = to_bytes(picture(1))
    with local_cluster(tmp_path, context_length=1024) as cluster:
        page.goto(cluster.url)
        choose(page, "photo.png", photo)
        page.locator("#texts").fill("a cat")
        query = page.get_by_label("Query").input_value() if button == "Rank" else "a cat"
        press(page, button)
        body = {"query": query, "documents": [picture_item(photo)]}
        [result] = httpx.post(f"{cluster.url}/v1/rerank", json=body).json()["results"]
    shown = dict(zip(*results(page), strict=True))
    score = shown["photo.png" if button == "Rank" else "a cat"]
    assert score == pytest.approx(result["relevance_score"], abs=1e-3)
