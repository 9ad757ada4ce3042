import pytest
from playwright.sync_api import expect, sync_playwright

from support.cluster import local_cluster
from support.processes import program


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=["--disable-quic"]
        )
        expect.set_options(timeout=60_000)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Checks, on leaving, that no script failed and that no other host was called."""
    page, faults, urls = browser.new_page(), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not faults
    assert all(url.startswith(("http://127.0.0.1:", "data:", "blob:")) for url in urls)


@pytest.fixture(scope="module")
def text_cluster(text_model):
    with local_cluster(text_model, "epd", context_length=200) as cluster:
        yield cluster
