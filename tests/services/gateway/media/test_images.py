import base64
import contextlib
import os
import struct
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from support.cluster import question, tokens_of
from support.tiny import picture, to_bytes
from triptych.runners.interface.media import UnitData
from triptych.runners.models.registry import open_model
from triptych.services.gateway.media import data_urls
from triptych.services.media.errors import MediaError
from triptych.services.media.images import read_image
from triptych.services.runtime.identity import MmHasher, content_digest, model_identity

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
        (FILE[:20], "truncated"),
        (to_bytes(picture(0, 200, 200), "JPEG")[:4000], "truncated"),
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
        assert data_urls.is_data_url(url)
        assert data_urls.read_data_url(url) == data


@pytest.mark.parametrize("url", ["data:image/png;base64", "data:;base64,A", "data:;base64,!!!!"])
def test_a_bad_data_url_is_refused(url):
    with pytest.raises(MediaError, match="data URL"):
        data_urls.read_data_url(url)


def test_a_data_url_with_too_many_escapes_is_refused():
    with pytest.raises(MediaError, match="use plain base64"):
        data_urls.read_data_url("data:," + "%41" * (2**23 + 1))


def test_a_12_bit_tiff_has_its_own_white():
    pixels = int(f"{0:03x}{2048:03x}{4095:03x}{4095:03x}", 16).to_bytes(6)
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    file = b"II*\0" + struct.pack("<I6sH", 14, pixels, len(tags)) + entries + bytes(4)
    assert np.asarray(read_image(file))[0, :, 0].tolist() == [0, 128, 255, 255]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "MPO"])
def test_each_format_is_told_by_its_bytes_and_gives_its_first_frame(format):
    later = {"save_all": True, "append_images": [Image.new("RGB", (16, 16), "blue")]}
    still = format in ("JPEG", "BMP", "TIFF")
    file = to_bytes(Image.new("RGB", (16, 16), "red"), format, **{} if still else later)
    assert read_image(file).getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=6)


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP"]),
    st.integers(0, 200),
    st.binary(max_size=4),
)
def test_a_damaged_picture_is_read_or_refused(format, at, junk):
    file = bytearray(to_bytes(PICTURE, format))
    file[at : at + len(junk)] = junk
    with contextlib.suppress(MediaError):
        assert read_image(bytes(file), 10_000).mode == "RGB"


@pytest.mark.parametrize("size", [(1, 1), (22, 3), (3, 22), (60_000, 2), (1, 60_000)])
def test_odd_sizes_are_answered(cluster, size):
    assert len(tokens_of(cluster.generate(question(picture(0, *size))))) == 12


def test_every_sample_gives_its_twins_answer(cluster):
    """For a folder of files, each beside a NAME.expected.png."""
    folder = os.environ.get("SAMPLE_IMAGES") or pytest.skip("SAMPLE_IMAGES names no folder")
    files = [path for path in Path(folder).iterdir() if not path.name.endswith(".expected.png")]
    assert files
    for path in files:
        pair = (path, path.with_suffix(".expected.png"))
        ours, twins = cluster.together(question(p.read_bytes(), logprobs=True) for p in pair)
        assert ours.choices == twins.choices, path.name


def test_mm_hash_covers_content_shape_precision_and_weights(vision_model, text_model):
    family, other = open_model(str(vision_model)), open_model(str(text_model))

    def mm_hash(family, precision, unit):
        return MmHasher(model_identity(family, precision)).mm_hash(content_digest(unit))

    unit = UnitData(bytes(30 * 150 * 3), (30, 150, 3))
    hashes = {
        mm_hash(family, "float32", unit),
        mm_hash(family, "float32", UnitData(unit.data, (150, 30, 3))),
        mm_hash(family, "float32", UnitData(b"\1" + unit.data[1:], unit.shape)),
        mm_hash(family, "int8", unit),
        mm_hash(other, "float32", unit),
    }
    assert [len(digest) for digest in hashes] == [32] * 5
