"""The bounds on the status page's previews."""

import asyncio

import pytest
from PIL import Image

from support.tiny import picture, to_bytes
from triptych.services.config.settings import Limits
from triptych.services.gateway.api.page.preview import Previewer
from triptych.services.gateway.request.errors import RequestError


async def upload(stalls=False):
    yield to_bytes(picture(1))
    if stalls:
        await asyncio.Event().wait()


async def test_a_stalled_upload_times_out_and_the_next_preview_follows():
    previewer = Previewer()
    stalled = asyncio.create_task(
        previewer.preview(upload(stalls=True), Limits(client_seconds=0.05))
    )
    await asyncio.sleep(0)
    assert (await previewer.preview(upload(), Limits()))["pages"] == 1
    assert "limits.client_seconds" in str(stalled.exception())


async def test_a_picture_with_too_many_pixels_is_refused(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # Restores what decoding sets.
    with pytest.raises(RequestError, match=r"limits\.pixels"):
        await Previewer().preview(upload(), Limits(pixels=1000))
