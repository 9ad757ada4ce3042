import base64
import http.server
import threading
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from support.tiny import picture, to_bytes
from triptych.runners.models import open_model
from triptych.runners.models.family import UnitData
from triptych.services.gateway import urls
from triptych.services.gateway.errors import MediaError
from triptych.services.gateway.images import read_image
from triptych.services.identity import mm_hash

PICTURE = picture(0, 9, 5)
FILE = to_bytes(PICTURE)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "file"
    path.write_bytes(to_bytes(PICTURE, format, exif=exif))
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    assert expected.size == ((9, 5) if orientation < 5 else (5, 9))
    assert np.array_equal(read_image(path.read_bytes()), expected)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("LA", (0, 128), {}, (127, 127, 127)),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", 0, {"format": "GIF", "transparency": 0}, (255, 255, 255)),
        ("1", 1, {"format": "BMP"}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), {"format": "TIFF"}, (0, 255, 255)),
        ("I;16", 0x8080, {}, (128, 128, 128)),
        ("F", 0.2, {"format": "TIFF"}, (51, 51, 51)),
        ("RGB", "red", {"exif": b"Exif\0\0II*\0\xff\xff"}, (255, 0, 0)),
        ("RGB", "red", {"format": "GIF", "append_images": [picture(1, 4, 4)]}, (255, 0, 0)),
    ],
)
def test_every_mode_becomes_rgb_on_white(mode, colour, options, expected):
    assert (
        read_image(to_bytes(Image.new(mode, (4, 4), colour), **options)).getpixel((1, 1))
        == expected
    )


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "empty"),
        (b"<html></html>", "not an image"),
        (b"%PDF-1.7", "PDF"),
        (FILE[:20], "truncated"),
        (to_bytes(picture(0, 200, 200), "JPEG")[:4000], "truncated"),
        (to_bytes(PICTURE, "TIFF", append_images=[PICTURE]), "2 pages"),
        (to_bytes(Image.new("1", (12000, 12000))), "pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause(file, cause):
    with pytest.raises(MediaError, match=cause):
        read_image(file)


@given(st.binary(max_size=200))
def test_data_urls_in_every_spelling(data):
    plain = base64.b64encode(data).decode()
    for url in (
        f"data:image/png;base64,{plain}",
        f"DATA:Image/PNG;charset=utf-8;BASE64,{plain.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(data).decode()}",
        f"data:application/octet-stream;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{quote(plain, safe='')}",
        f"data:image/png,{quote(data)}",
    ):
        assert urls.is_data_url(url)
        assert urls.read_data_url(url) == data


@pytest.mark.parametrize("url", ["data:image/png;base64", "data:;base64,A", "data:;base64,!!!!"])
def test_a_bad_data_url_is_refused(url):
    with pytest.raises(MediaError, match="data URL"):
        urls.read_data_url(url)


@pytest.fixture
def site():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.visits.append(self.path)
            moves = {"/moved": "/file", "/loop": "/loop", "/away": f"{server.alias}/file"}
            self.send_response(302 if self.path in moves else 200 if self.path == "/file" else 404)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(FILE)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.visits, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.alias = f"http://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


async def test_urls_are_fetched_only_from_allowed_hosts(site, monkeypatch):
    with pytest.raises(MediaError, match="--allow-media-host"):
        await urls.Fetcher([]).fetch(f"{site.url}/file")
    fetcher = urls.Fetcher(["127.0.0.1"])
    with pytest.raises(MediaError, match="'localhost' is not allowed"):
        await fetcher.fetch(f"{site.url}/away")
    assert site.visits == ["/away"]
    assert await fetcher.fetch(f"{site.url}/moved") == FILE
    monkeypatch.setattr(urls, "MAX_BYTES", 10)
    for path, cause in {"/loop": "redirects", "/none": "404", "/file": "larger"}.items():
        with pytest.raises(MediaError, match=cause):
            await fetcher.fetch(site.url + path)
    with pytest.raises(MediaError, match="must start with"):
        await fetcher.fetch(f"file://{__file__}")
    await fetcher.close()


def test_mm_hash_covers_content_shape_precision_and_weights(vision_model, text_model):
    family, other = open_model(str(vision_model)), open_model(str(text_model))
    unit = UnitData(bytes(30 * 150 * 3), (30, 150, 3))
    hashes = {
        mm_hash(family, "float32", unit),
        mm_hash(family, "float32", UnitData(unit.data, (150, 30, 3))),
        mm_hash(family, "float32", UnitData(b"\1" + unit.data[1:], unit.shape)),
        mm_hash(family, "int8", unit),
        mm_hash(other, "float32", unit),
    }
    assert [len(digest) for digest in hashes] == [32] * 5
