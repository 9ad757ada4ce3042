"""Merges a request's media options with the config's defaults, and holds them to its limits."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from triptych.protos.v1.inference_pb2 import MediaOptions
from triptych.runners.interface.media import MediaProcessor, ProcessingOptions
from triptych.services.config.settings import Limits, ModelSettings
from triptych.services.gateway.request.errors import invalid
from triptych.services.media.documents import PageOptions
from triptych.services.media.errors import MediaError

FRAME_OPTIONS = {"num_frames", "fps"}
MIN_DPI = 18
MAX_DPI = 1200
MAX_PAGE_RANGES = 1024
# These limits hold if the config sets none, unless the model's own defaults are higher.
PROCESSED_PIXELS = 4_194_304
FRAMES = 256


def read_options(
    given: MediaOptions, supported: Collection[str], settings: ModelSettings
) -> ProcessingOptions:
    asked: dict[str, Any] = {
        field.name: value
        for field, value in given.ListFields()
        if field.name not in ("pages", "dpi")
    }
    defaults = settings.media.model_dump(exclude_none=True)
    if asked.keys() & FRAME_OPTIONS:
        defaults = {name: value for name, value in defaults.items() if name not in FRAME_OPTIONS}
    values = defaults | asked
    for name, value in values.items():
        if name not in supported:
            cause = f"is not an option of this model's, which has {', '.join(supported) or 'none'}"
            raise invalid(name, cause)
        if not 0 < value < math.inf:
            raise invalid(name, f"must be above 0, not {value}")
    return ProcessingOptions(**values)


def read_page_options(given: MediaOptions) -> PageOptions:
    options = PageOptions(dpi=given.dpi) if given.HasField("dpi") else PageOptions()
    if not MIN_DPI <= options.dpi <= MAX_DPI:
        raise invalid("dpi", f"must be from {MIN_DPI} to {MAX_DPI}, not {options.dpi}")
    if not given.pages:
        return options
    ranges = []
    for item in given.pages.split(",", MAX_PAGE_RANGES):
        match = re.fullmatch(r" *([1-9]\d{0,8}) *(- *([1-9]\d{0,8})?)? *", item, re.ASCII)
        if not match or int(match[3] or match[1]) < int(match[1]):
            raise invalid("pages", f'must be numbers from 1, as in "1-3,7,9-", not {item[:40]!r}')
        ranges.append(
            (int(match[1]), None if match[2] and not match[3] else int(match[3] or match[1]))
        )
    return replace(options, ranges=ranges)


def cap_options(
    options: ProcessingOptions, limits: Limits, processor: MediaProcessor
) -> ProcessingOptions:
    """Refuses options that are over the limits, and puts the limits on the model's own choices."""
    pixels = limits.processed_pixels or max(PROCESSED_PIXELS, processor.default_pixels)
    frames = limits.frames or max(FRAMES, processor.default_frames)
    for name, maximum, limit in (
        ("min_pixels", options.max_pixels or math.inf, "max_pixels"),
        ("min_pixels", pixels, "limits.processed_pixels"),
        ("max_pixels", pixels, "limits.processed_pixels"),
        ("longest_edge", math.isqrt(pixels), "limits.processed_pixels"),
        ("num_frames", frames, "limits.frames"),
        ("fps", 1000, "a frame a millisecond"),
    ):
        value = getattr(options, name)
        if not 0 <= value <= maximum:
            raise invalid(name, f"must be at most {maximum} ({limit}), not {value}")
    if options.num_frames and options.fps:
        raise invalid("fps", "cannot be used with num_frames")
    if min(options.most_pixels, options.most_frames) < 1:
        raise MediaError("not a handle from Encode")
    # A handle keeps the limits that it was made under, since its units were cut by them.
    return replace(
        options,
        most_pixels=min(pixels, options.most_pixels),
        most_frames=min(frames, options.most_frames),
    )
