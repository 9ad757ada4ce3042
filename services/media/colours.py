"""Brings pictures and frames that declare other colours to sRGB, which models were trained on."""

import contextlib
import io
import random

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageCms

from triptych.runners.interface.media import Pixels

# Code points of ITU-T H.273. The primaries of BT.709 are those of sRGB.
BT709 = 1
UNSPECIFIED = 2
SRGB_TRANSFER = 13
# Transfer functions that players show as they would sRGB's. The others are linear, log or HDR.
DISPLAY_TRANSFERS = (0, BT709, UNSPECIFIED, 4, 5, 6, 7, SRGB_TRANSFER, 14, 15)

SRGB_TOLERANCE = 3  # Of 255. The many profiles of sRGB round its curve in their own ways.

_SRGB = ImageCms.createProfile("sRGB")
_SAMPLE_BYTES = random.Random(0).randbytes(4 * 256)


def apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Applies an ICC profile. One that is damaged, or is not for the picture's mode, is ignored."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        if profile:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            transform = ImageCms.buildTransform(source, _SRGB, image.mode, mode)
            if _changes_colours(transform):
                return transform.apply(image)
    return image


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """Tries a transform on sample colours, since a profile's name does not say if it is sRGB."""
    samples = Image.frombytes(transform.input_mode, (256, 1), _SAMPLE_BYTES)
    before = np.asarray(samples.convert(transform.output_mode), np.int16)
    return bool(np.abs(np.asarray(transform.apply(samples)) - before).max() > SRGB_TOLERANCE)


def apply_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Converts an RGB picture whose colours are declared as a video's are, as in HEIF."""
    if _is_srgb(primaries, transfer):
        return image
    frame = av.VideoFrame.from_image(image)  # type: ignore[no-untyped-call]
    frame.color_primaries = primaries
    frame.color_trc = transfer
    return Image.fromarray(frame_to_srgb(frame, VideoReformatter()))


def frame_to_srgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Pixels:
    """Maps gamut and tones with FFmpeg. Frames share a reformatter, whose tables take time."""
    if not _is_srgb(frame.color_primaries, frame.color_trc):
        transfer = frame.color_trc if frame.color_trc in DISPLAY_TRANSFERS else SRGB_TRANSFER
        with contextlib.suppress(av.FFmpegError):  # It lacks some rare transfer functions.
            frame = reformatter.reformat(
                frame, format="rgb24", dst_color_primaries=BT709, dst_color_trc=transfer
            )
    return np.asarray(reformatter.reformat(frame, format="rgb24").to_ndarray(), np.uint8)


def _is_srgb(primaries: int, transfer: int) -> bool:
    return primaries in (0, BT709, UNSPECIFIED) and transfer in DISPLAY_TRANSFERS
