"""Reads a file as pages: those of a PDF or a TIFF, or else the one that a picture has."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triptych.runners.interface.media import MediaMetadata, Modality, Pixels
from triptych.services.config.settings import Limits
from triptych.services.media import jobs, workers
from triptych.services.media.errors import MediaError
from triptych.services.media.images import image_sizes

POINTS_PER_INCH = 72
PDF_START = re.compile(rb"(\xef\xbb\xbf)?[\s!-~]{0,1019}?%PDF-")


@dataclass(frozen=True)
class PageOptions:
    """The pages to take, as ranges of numbers from 1 with None for the last; and a PDF's dpi."""

    ranges: Sequence[tuple[int, int | None]] = ((1, None),)
    dpi: int = 144


class ReadPage(NamedTuple):
    pixels: Pixels
    text: bytes = b""  # A PDF's own text, as page_text.py packs it.


def is_pdf(file: bytes) -> bool:
    """Readers allow a little text, such as a mail's headers, before the signature."""
    return PDF_START.match(file) is not None


def list_pages(file: bytes, options: PageOptions, limits: Limits) -> list[jobs.Page]:
    """Returns each chosen page's index and size, without rendering it. Raises MediaError."""
    return [page for _, page in numbered_pages(file, options, limits)]


def numbered_pages(
    file: bytes, options: PageOptions, limits: Limits
) -> list[tuple[int, jobs.Page]]:
    """Like `list_pages`, with each page's number from 1. A TIFF's thumbnails are not counted."""
    if pdf := is_pdf(file):
        scale = options.dpi / POINTS_PER_INCH
        sizes = workers.call(jobs.pdf_page_sizes, workers.SharedFile(file))[0]
        pages = [
            (index, max(1, round(width * scale)), max(1, round(height * scale)))
            for index, (width, height) in enumerate(sizes)
        ]
    else:
        pages = image_sizes(file, limits)
    numbers = _chosen(options, len(pages), limits.pages) if pdf or len(pages) > 1 else [1]
    pages = [pages[number - 1] for number in numbers]
    if any(width * height > limits.pixels for _, width, height in pages):
        raise MediaError(f"a page has more than {limits.pixels} pixels (limits.pixels); lower dpi")
    return [
        (number, (index, MediaMetadata(Modality.IMAGE, width, height)))
        for number, (index, width, height) in zip(numbers, pages, strict=True)
    ]


def _chosen(options: PageOptions, count: int, most: int) -> list[int]:
    if (highest := max(end or start for start, end in options.ranges)) > count:
        raise MediaError(f"the file has {count} pages, so there is no page {highest}")
    runs = [range(start, (end or count) + 1) for start, end in options.ranges]
    if (chosen := sum(map(len, runs))) > most:
        cause = f"{chosen} pages are more than {most} (limits.pages)"
        raise MediaError(f"{cause}; choose some with the media option `pages`")
    return [number for run in runs for number in run]


def read_pages(
    file: workers.SharedFile, pdf: bool, pages: Sequence[jobs.Page], limits: Limits
) -> Generator[ReadPage, None, None]:
    """Renders or decodes pages from `list_pages`, each valid until the next. Raises MediaError."""
    if not pdf:
        with workers.stream(jobs.pictures, file, pages, limits) as pictures:
            yield from map(ReadPage, pictures)
        return
    with workers.stream(jobs.pdf_pages, file, pages) as results:
        for index, _ in pages:
            try:
                text = next(results)
                yield ReadPage(next(results), text)
            except MediaError as error:
                raise MediaError(f"page {index + 1}: {error}") from None
