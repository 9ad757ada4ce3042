"""Reads a file as pages: those of a PDF or a TIFF, or else the one that a picture has."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from triptych.runners.interface.media import MediaMetadata, Modality
from triptych.services.config.settings import Limits
from triptych.services.gateway.media.images import image_sizes, read_image
from triptych.services.gateway.request.errors import MediaError

POINTS_PER_INCH = 72
PDF_START = re.compile(rb"(\xef\xbb\xbf)?[\s!-~]{0,1019}?%PDF-")
PDF_WORKER = Path(__file__).with_name("pdf_worker.py")
WORKER_REFUSED = 3  # As in the worker, which only its own process imports.


@dataclass(frozen=True)
class PageOptions:
    """The pages to take, as ranges of numbers from 1 with None for the last; and a PDF's dpi."""

    ranges: Sequence[tuple[int, int | None]] = ((1, None),)
    dpi: int = 144


def is_pdf(file: bytes) -> bool:
    """Readers allow a little text, such as a mail's headers, before the signature."""
    return PDF_START.match(file) is not None


def list_pages(
    file: bytes, options: PageOptions, limits: Limits
) -> list[tuple[int, MediaMetadata]]:
    """Returns each chosen page's index and size, without rendering it. Raises MediaError."""
    if pdf := is_pdf(file):
        scale = options.dpi / POINTS_PER_INCH
        sizes = enumerate(json.loads(_run_worker(file)))
        pages = [(i, max(1, round(w * scale)), max(1, round(h * scale))) for i, (w, h) in sizes]
    else:
        pages = image_sizes(file, limits)
    if pdf or len(pages) > 1:
        pages = [pages[number - 1] for number in _chosen(options, len(pages), limits.pages)]
    if any(width * height > limits.pixels for _, width, height in pages):
        raise MediaError(f"a page has more than {limits.pixels} pixels (limits.pixels); lower dpi")
    return [(index, MediaMetadata(Modality.IMAGE, width, height)) for index, width, height in pages]


def _chosen(options: PageOptions, count: int, most: int) -> list[int]:
    if (highest := max(end or start for start, end in options.ranges)) > count:
        raise MediaError(f"the file has {count} pages, so there is no page {highest}")
    runs = [range(start, (end or count) + 1) for start, end in options.ranges]
    if (chosen := sum(map(len, runs))) > most:
        cause = f"{chosen} pages are more than {most} (limits.pages)"
        raise MediaError(f"{cause}; choose some with the media option `pages`")
    return [number for run in runs for number in run]


def read_page(file: bytes, index: int, size: MediaMetadata, limits: Limits) -> Image.Image:
    """Renders or decodes a page from `list_pages`. Raises MediaError."""
    if not is_pdf(file):
        return read_image(file, limits.pixels, index)
    pixels = _run_worker(file, index, size.width, size.height)
    return Image.frombytes("RGB", (size.width, size.height), pixels)


def _run_worker(file: bytes, *arguments: int) -> bytes:
    command = [sys.executable, "-P", str(PDF_WORKER), *map(str, arguments)]
    worker = subprocess.run(command, input=file, capture_output=True, process_group=0)
    where = f"page {arguments[0] + 1}: " if arguments else ""
    if worker.returncode == WORKER_REFUSED:
        raise MediaError(where + worker.stdout.decode())
    if worker.returncode < 0 or b"MemoryError" in worker.stderr:
        raise MediaError(f"{where}the PDF is damaged, or takes too much time or memory to render")
    if worker.returncode:
        raise RuntimeError(f"the PDF worker failed: {worker.stderr.decode(errors='replace')}")
    return worker.stdout
