"""Reads a picture file as a person would see it: upright, in RGB, on white."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
import pi_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from triptych.runners.interface.media import MediaMetadata, Modality
from triptych.services.config.settings import Limits
from triptych.services.gateway.request.errors import MediaError

# Pillow knows more formats, but some of those hand the file to other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()
# Pillow's warnings are about users' files, and of no use to the operator.
warnings.filterwarnings("ignore", module=r"PIL\.")


def image_metadata(file: bytes, limits: Limits) -> MediaMetadata:
    """Reads the size in a picture's header, which is before any rotation. Raises MediaError."""
    with _opened(file, limits.pixels) as image:
        return MediaMetadata(Modality.IMAGE, *image.size)


def read_image(file: bytes, max_pixels: int = Limits().pixels) -> Image.Image:
    """Decodes a picture, or an animation's first frame. Raises MediaError."""
    with _opened(file, max_pixels) as image:
        image.load()
        return _upright(_to_rgb(image), image)


@contextlib.contextmanager
def _opened(file: bytes, max_pixels: int) -> Iterator[Image.Image]:
    Image.MAX_IMAGE_PIXELS = max_pixels  # Some formats take memory even as they are opened.
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
            raise MediaError(f"the TIFF has {pages} pages; send each page as its own image")
        yield image
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise MediaError(f"the image has more than {max_pixels} pixels (limits.pixels)") from None
    except UnidentifiedImageError:
        raise MediaError(_unidentified_cause(file)) from None
    except Exception as error:  # Decoders raise all kinds on bad bytes.
        raise MediaError(f"the image is truncated or damaged: {error!s:.200}") from None


def _unidentified_cause(file: bytes) -> str:
    if not file:
        return "not an image: the file is empty"
    if file.startswith(b"%PDF"):
        return "not an image: a PDF; send each page as its own image"
    if file.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")):
        return "the image is truncated or damaged"
    return f"not an image in any of {', '.join(FORMATS)}"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit and float pixels to 8 bits, which Pillow's own conversion would clip at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(values.max())
    ranges = (1, 255, 65535) if image.mode == "F" else (65535,)
    white = next((limit for limit in ranges if peak <= limit), peak)
    gray = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # Damaged metadata is ignored.
        return image.transpose(_TO_UPRIGHT[original.getexif()[ExifTags.Base.Orientation]])
    return image
