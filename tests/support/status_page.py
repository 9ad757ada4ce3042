"""What a user does on the status page, in a browser."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def choose(page, name, data, kind="application/octet-stream"):
    expect(field := page.locator("input[type=file]")).to_be_visible()
    field.set_input_files({"name": name, "mimeType": kind, "buffer": data})


def press(page, button):
    """Returns the answer, once it is whole."""
    page.get_by_role("button", name=button).click()
    expect(page.get_by_role("button", name=button)).to_be_enabled()
    return page.locator("#answer").text_content().strip()


def shown_picture(page):
    expect(image := page.get_by_alt_text("The chosen picture")).to_be_visible()
    return image.evaluate("image => image.decode().then(() => image.src)")
