"""The status page in a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from support.cluster import local_cluster, question
from support.processes import program
from support.tiny import picture

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=["--disable-quic"]
        )
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_it_shows_the_cluster_and_answers_about_a_picture(
    page, vision_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    picture(1).save(file := tmp_path / "picture.png")
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: urls.append(request.url))
    with local_cluster(vision_model, "e-p-d", served_model_name=MARKUP) as cluster:
        page.goto(cluster.url)
        page.get_by_label("Admin key").fill("boss")
        page.get_by_label("API key").fill("user")
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.locator(".pool strong")).to_have_text(
            ["gateway", "store", "encoder", "prefill", "decode"]
        )

        page.locator("#picture").set_input_files(file)
        page.get_by_role("button", name="Ask").click()
        expect(page.locator(".request")).to_contain_text("7/7 encoded")
        expect(page.locator(".request .bar")).to_have_count(5)
        same = question(picture(1), "Describe this picture.", max_tokens=128, ignore_eos=False)
        answer = cluster.generate(same, metadata=[("authorization", "Bearer user")]).choices[0].text
        assert page.locator("#answer").text_content().strip() == answer.strip()
        expect(page.locator("#figures")).to_contain_text("Units reused50%")

        page.locator("#picture").set_input_files(__file__)
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#answer")).to_contain_text("not an image")
    assert not faults
    assert all(url.startswith((cluster.url, "data:")) for url in urls)
