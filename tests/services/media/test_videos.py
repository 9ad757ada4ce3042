"""Reading the videos that people really send."""

import io

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from support.recordings import clip, recording
from support.tiny import picture
from triptych.services.config.settings import Limits
from triptych.services.media.errors import MediaError
from triptych.services.media.videos import read_frames, video_metadata

GREYS = [Image.new("RGB", (48, 32), (4 * n,) * 3) for n in range(60)]


def first_frame(file):
    return Image.fromarray(next(read_frames(file, [0], Limits())))


def numbers(file, wanted):
    return [round(np.mean(frame) / 4) for frame in read_frames(file, wanted, Limits())]


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        ("mp4", "libx264"),
        ("webm", "libvpx-vp9"),
        ("matroska", "libx264"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
        ("mpeg", "mpeg1video"),
        ("asf", "wmv2"),
        ("flv", "flv"),
    ],
)
def test_the_right_frames_come_from_any_format(kind, codec):
    file, wanted = (
        clip(
            GREYS,
            30,
            kind=kind,
            codec=codec,
            g="8",
            crf="8",
            qmax="40" if codec.startswith("lib") else "2",
        ),
        [0, 1, 7, 8, 30, 47, 59],
    )
    metadata = video_metadata(file, Limits())
    assert (metadata.width, metadata.height, metadata.frames, round(metadata.seconds, 2)) == (
        48,
        32,
        60,
        2,
    )
    assert numbers(file, wanted) == wanted


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_rotation_tag_is_applied(rotation):
    upright = picture(0, 48, 32)
    file = clip([upright.rotate(-rotation, expand=True)] * 2, rotation=rotation)
    assert (video_metadata(file, Limits()).width, first_frame(file)) == (
        48,
        upright,
    )


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_a_mirroring_display_matrix_is_applied(rotation, flip):
    """FFmpeg defines the matrix as a rotation, counter-clockwise, and then the flips."""
    stored = picture(0, 48, 32)
    shown = stored.rotate(rotation, expand=True)
    shown = ImageOps.mirror(shown) if flip == "hflip" else ImageOps.flip(shown)
    file = clip([stored] * 2, rotation=rotation, flips={flip: True})
    assert video_metadata(file, Limits()).width == shown.width
    assert first_frame(file) == shown


@pytest.mark.parametrize(("rotation", "shown"), [(0, (64, 32)), (90, (32, 64))])
def test_wide_pixels_are_stretched(rotation, shown):
    file = clip(GREYS[:2], kind="mp4", codec="libx264", rotation=rotation, aspect="4/3")
    metadata = video_metadata(file, Limits())
    assert (metadata.width, metadata.height) == first_frame(file).size == shown


def test_a_video_that_has_lost_much_of_its_length_is_refused():
    file = clip([picture(n, 48, 32) for n in range(40)], kind="matroska", codec="ffv1")
    with pytest.raises(MediaError, match=r"of the 10\.0 s that its header states"):
        video_metadata(file[: len(file) // 2], Limits())


@pytest.mark.parametrize("pyramid", ["none", "normal"])
def test_skipping_the_frames_that_none_depends_on_changes_no_pixel(pyramid):
    pictures = [picture(0, 64, 48).rotate(n) for n in range(60)]
    options = {"x264-params": f"bframes=3:b-adapt=0:b-pyramid={pyramid}:keyint=25"}
    file = clip(pictures, 30, kind="mp4", codec="libx264", **options)
    with av.open(io.BytesIO(file)) as container:
        every = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for wanted in (range(0, 60, 7), range(3, 60, 15), [1, 2, 59]):
        taken = list(read_frames(file, wanted, Limits()))
        assert np.array_equal(taken, [every[number] for number in wanted])


def test_a_frame_for_each_change_counts_as_a_constant_rate():
    file = clip(GREYS[:4], 10, times=[0, 3000, 6000, 29_900])
    metadata = video_metadata(file, Limits())
    assert round(metadata.seconds) == 30
    wanted = [round(metadata.frames * share) for share in (0, 0.09, 0.11, 0.19, 0.21, 0.9)]
    assert numbers(file, wanted) == [0, 0, 1, 1, 2, 2]


def test_a_damaged_frame_is_skipped():
    file = bytearray(clip(GREYS[:10]))
    with av.open(io.BytesIO(file)) as container:
        packet = list(container.demux())[4]
    file[packet.pos : packet.pos + 8] = bytes(8)
    assert numbers(bytes(file), [0, 4, 9]) == [0, 5, 9]


def test_a_wrong_count_in_the_header_is_ignored():
    file = bytearray(clip(GREYS[:10], kind="avi"))
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        at = file.index(chunk) + offset
        file[at : at + 4] = (5000).to_bytes(4, "little")
    metadata = video_metadata(bytes(file), Limits())
    assert (metadata.frames, metadata.seconds, numbers(bytes(file), [9])) == (10, 2.5, [9])


def test_what_is_no_video_or_too_much_is_named(tmp_path):
    whole = clip(GREYS, kind="mp4", codec="libx264")
    (tmp_path / "other.mp4").write_bytes(whole)
    for file, limits, cause in [
        (b"", {}, "empty"),
        (b"<html>", {}, "not video"),
        (whole[: len(whole) // 2], {}, "truncated"),
        (recording(np.zeros(999, np.int16)), {}, "no video stream"),
        (f"ffconcat version 1.0\nfile {tmp_path}/other.mp4\n".encode(), {}, "not video"),
        (whole, {"media_seconds": 14}, "limits.media_seconds"),
        (whole, {"pixels": 1000}, "limits.pixels"),
    ]:
        with pytest.raises(MediaError, match=cause):
            video_metadata(file, Limits(**limits))
