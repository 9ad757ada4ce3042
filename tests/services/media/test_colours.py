"""Pictures and videos that declare their colours are brought to sRGB."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from triptych.services.config.settings import Limits
from triptych.services.media.images import read_image
from triptych.services.media.videos import read_frames

BT2020, PQ, HLG = 9, 16, 18
RED_IN_BT2020 = np.array([0.6274, 0.0691, 0.0164])  # BT.709's red in linear light, from BT.2087.


def swapped_profile():
    """sRGB under another name, with its red and blue primaries exchanged."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = data.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    data = bytearray(data)
    red, blue = data.index(b"rXYZ"), data.index(b"bXYZ")
    struct.pack_into("4s", data, red, b"bXYZ")
    struct.pack_into("4s", data, blue, b"rXYZ")
    return bytes(data)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("WEBP", "RGB")],
)
def test_an_icc_profile_is_applied_and_a_damaged_one_ignored(kind, mode):
    for profile, expected in ((swapped_profile(), (0, 0, 255)), (b"damaged" * 30, (255, 0, 0))):
        Image.new("RGB", (16, 16), "red").convert(mode).save(
            file := io.BytesIO(), kind, icc_profile=profile
        )
        assert read_image(file.getvalue()).getpixel((8, 8)) == pytest.approx(expected, abs=6)


def test_a_profile_is_judged_by_its_colours_and_not_its_name():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    linear = bytearray(srgb)
    struct.pack_into(">4s4xIH", linear, srgb.index(b"para"), b"curv", 1, 256)  # A gamma of 1.
    for profile, expected in ((srgb, 55), (bytes(linear), 128)):
        Image.new("RGB", (4, 4), (55,) * 3).save(file := io.BytesIO(), "PNG", icc_profile=profile)
        assert read_image(file.getvalue()).getpixel((0, 0)) == (expected,) * 3


def pq(nits):
    """SMPTE ST 2084."""
    y = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)


def hlg(light):
    """ITU-R BT.2100."""
    high = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), high)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transfer", "signal"), [(PQ, pq(203 * RED_IN_BT2020)), (HLG, hlg(0.26 * RED_IN_BT2020))]
)
def test_red_stays_red_in_hdr_video(transfer, signal):
    pixels = np.tile((signal * 65535).astype(np.uint16), (32, 32, 1))
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace=BT2020, dst_color_range=1)
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("ffv1", 10, width=32, height=32, pix_fmt="yuv420p10le")
        for target in (stream.codec_context, frame):
            target.color_primaries, target.color_trc, target.colorspace = BT2020, transfer, BT2020
        container.mux([*stream.encode(frame), *stream.encode()])
    [picture] = read_frames(file.getvalue(), [0], Limits())
    red, green, blue = picture[16, 16].tolist()
    assert red > 170 and max(green, blue) < red / 3
