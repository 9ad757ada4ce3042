"""The status page's figures and keys, in a real browser."""

import asyncio
import contextlib
import re
import threading

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from support.cluster import local_cluster, paused, question
from support.heic import heic
from support.processes import MINILM
from support.status_page import MARKUP, choose, press, shown_picture
from support.tiny import picture, to_bytes
from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1.admin_pb2 import PoolChange

USER = [("authorization", "Bearer user")]


@contextlib.contextmanager
def frozen(cluster):
    """Blocks the gateway's event loop. Its port stays open, as a stopped process's does."""
    entered, released = threading.Event(), threading.Event()
    cluster.launcher._loop.call_soon_threadsafe(lambda: (entered.set(), released.wait()))
    try:
        assert entered.wait(60)
        yield
    finally:
        released.set()


def test_it_shows_the_cluster_and_answers_about_a_picture(page, vision_model, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    settings = {"served_model_name": MARKUP, "context_length": 400, "limits": {"request_mb": 1}}
    with local_cluster(vision_model, "e-p-d", **settings) as cluster:
        page.goto(cluster.url)
        page.get_by_label("Admin key").fill("boss")
        choose(page, "picture.tiff", to_bytes(picture(1), "TIFF"))
        expect(page.locator("#preview")).to_contain_text("needs the API key")
        page.get_by_label("API key").fill("user")
        assert shown_picture(page)
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.locator(".pool strong")).to_have_text(
            ["gateway", "store", "encoder", "prefill", "decode"]
        )

        choose(page, "picture.png", to_bytes(picture(1)))
        page.get_by_label("Max tokens").clear()
        answer = press(page, "Ask")
        expect(page.locator(".request")).to_contain_text("7/7 encoded")
        expect(page.locator(".request .bar")).to_have_count(6)
        sample = page.get_by_label("Question").input_value()
        same = question(picture(1), sample, max_tokens=None, ignore_eos=False)
        assert answer == cluster.generate(same, metadata=USER).choices[0].text.strip()
        expect(page.locator("#figures")).to_contain_text("Units reused50%")
        cells = page.locator("#usage td")
        expect(cells.nth(0)).to_have_text(re.compile("^key-[0-9a-f]+$"))
        expect(cells.nth(1)).to_have_text(MARKUP)
        expect(cells.nth(2)).to_have_text("2")
        expect(cells.nth(6)).to_have_text("14")
        expect(cells.nth(7)).to_contain_text(re.compile("decode .*encoder .*prefill "))

        choose(page, "notes.png", b"some words")
        expect(page.locator("#preview")).to_contain_text("No preview: not an image")
        assert not press(page, "Ask")
        expect(page.locator("#note")).to_have_text(re.compile(r"^notes\.png: not an image"))
        expect(page.locator(".refusal")).to_contain_text("not an image")
        choose(page, "large.tiff", bytes(2**20 + 1))
        expect(page.locator("#preview")).to_contain_text("limits.request_mb")

        page.get_by_label("Admin key").fill("ключ")  # No header can hold these letters.
        expect(page.locator("#state")).to_contain_text("TRIPTYCH_ADMIN_KEY")
        expect(page.locator("#figures")).to_be_hidden()
        expect(page.locator("#usage")).to_be_hidden()


def test_each_key_gets_a_verdict_and_a_file_is_uploaded_once(page, vision_model, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    uploads = []
    page.on("request", lambda request: request.url.endswith("/preview") and uploads.append(request))
    with local_cluster(vision_model, "epd") as cluster:
        assert "tiny" not in httpx.get(f"{cluster.url}/page/model").text
        page.goto(cluster.url)
        choose(page, "phone.heic", heic(Image.new("RGB", (64, 64), "red")))
        fields = [page.get_by_label("API key"), page.get_by_label("Admin key")]
        for field, start in zip(fields, ("use", "bos"), strict=True):
            expect(field).to_have_accessible_description("")
            field.press_sequentially(start)
        for field in fields:
            expect(field).to_have_accessible_description("This key was refused.")
        assert not uploads
        press(page, "Ask")
        expect(page.locator("#note")).to_have_text("Enter a valid API key above.")
        for field, end in zip(fields, "rs", strict=True):
            field.press("End")
            field.press(end)
        for field in fields:
            expect(field).to_have_accessible_description("Accepted.")
        assert shown_picture(page)
        assert len(uploads) == 1


def test_a_frozen_gateway_makes_the_figures_stale_until_it_thaws(page, text_cluster):
    page.clock.install(time=0)  # The page's seconds then do not depend on this machine's load.
    page.clock.pause_at(3600)
    page.goto(text_cluster.url)
    expect(state := page.locator("#state")).to_have_text("ready")
    with frozen(text_cluster):
        page.clock.run_for(4000)
        expect(state).to_contain_text("stale")
        expect(page.locator("#figures")).to_have_css("filter", "grayscale(1)")
    page.clock.resume()
    expect(state).to_have_text("ready")
    expect(page.locator("#figures")).to_have_css("filter", "none")


def test_the_waterfall_and_the_usage_can_be_read_on_a_phone(page, cluster):
    cluster.generate(question(picture(81), "On a phone?"))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(cluster.url)
    expect((row := page.locator(".request").first).locator(".bar")).to_have_count(6)
    assert row.locator(".bar").first.locator("..").bounding_box()["width"] > 280
    for stage in ("prepare", "read", "encode", "prefill", "transfer", "decode"):
        expect(row.get_by_text(re.compile(rf"{stage} [\d.]+ m?s"))).to_be_visible()
    assert page.locator("#usage").bounding_box()["width"] < 360
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_no_stage_is_shown_to_last_through_an_outage(page, text_model):
    with local_cluster(text_model, pools={"prefill": {}, "decode": {"replicas": 2}}) as cluster:
        peers = cluster.service("gateway").gateway.model.peers

        async def wait_for_context_length(real=peers.wait_for_context_length):
            if any(replica.status().state != "ready" for replica in cluster.launcher.replicas):
                await asyncio.sleep(1)  # As if the next replica took a second to come.
            return await real()

        with cluster.losing_a_decoder(after=5):
            peers.wait_for_context_length = wait_for_context_length
            cluster.generate(question("Go on.", max_tokens=20))
        page.goto(cluster.url)
        expect(row := page.locator(".request")).to_contain_text(re.compile(r"Waited .* a replica"))
        total = float(row.locator(".total").text_content().removesuffix(" s"))
        spans = row.locator(".bar").evaluate_all(
            "bars => bars.map(({style}) => [style.marginLeft, style.width].map(parseFloat))"
        )
        times = row.locator(".times > span").all_text_contents()
    covered = sum(any(a <= at / 10 < a + width for a, width in spans) for at in range(1000)) / 1000
    assert (1 - covered) * total > 0.9
    for text in times:
        parts = re.findall(r"([\d.]+) (m?s)", text)
        assert sum(float(n) / (1000 if unit == "ms" else 1) for n, unit in parts) < total - 0.9


def test_several_models_can_be_tried_and_attainment_and_changes_are_shown(page, text_model):
    models = {"vectors": MINILM}
    with local_cluster(
        text_model, models=models, slo={"ttft_seconds": 500}, context_length=60
    ) as cluster:
        change = PoolChange(time=1e9, pool="lm", before=1, after=2, reason=MARKUP)
        cluster.launcher.directory.changes = [change]
        page.goto(cluster.url)
        expect(page.locator("#changes")).to_contain_text(f"lm 1 → 2: {MARKUP}")
        expect(page.locator("#chosen-model option")).to_have_text(["tiny", MINILM])
        page.locator("#question").fill("Hi")
        assert press(page, "Ask")
        expect(page.locator("#figures")).to_contain_text("tiny within the SLO100%")
        expect(page.locator("#recent")).to_contain_text("tiny: ")
        with paused(cluster.service("lm").runner, "step") as entered:
            page.get_by_role("button", name="Ask").click()
            assert entered.wait(60)
            page.get_by_label("Model").select_option("vectors")
            expect(page.locator(".request").first).to_contain_text("cancelled")
        expect(page.locator("#note")).to_be_empty()
        page.get_by_role("button", name="Embed").click()
        expect(page.locator("#answer")).to_contain_text("Cosine similarity")
        expect(page.locator("#recent")).to_contain_text("vectors: ")
        page.get_by_label("Model").select_option("tiny")
        expect(page.locator("#answer")).to_be_empty()


@pytest.mark.slow
def test_it_says_which_tier_served(page, text_model, tmp_path):
    request = api.GenerateRequest(
        prompt={"token_ids": [10, 11, 12, 13] * 200 + [10]}, sampling={"max_tokens": 1}
    )
    with local_cluster(text_model, kv_folder=str(tmp_path / "kv")) as cluster:
        cluster.generate(request)
    with local_cluster(text_model, kv_folder=str(tmp_path / "kv")) as cluster:
        cluster.generate(request)
        page.goto(cluster.url)
        expect(page.locator("#figures")).to_contain_text("Read from the folder100%")
        expect(page.locator(".request")).to_contain_text("801 in (800 cached, 800 from the folder)")
        expect(page.locator("#pools")).to_contain_text("50 blocks in the folder")
