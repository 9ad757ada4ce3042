"""Reads the values of vLLM's flags as vLLM does, and turns them into keys of the config.

Each function raises ValueError for a value that it cannot honour.
"""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triptych.services.config.settings import Limits

Keys = dict[str, Any]  # By their paths, such as `limits.images`.

FILE_LIMITS = {"image": "limits.images", "video": "limits.videos", "audio": "limits.sounds"}


def human_int(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgt])|(\d{1,20})([KMGT])", text.strip())
    if not match:
        return int(text)
    if match[2]:
        return int(float(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    return int(match[3]) << 10 * ("KMGT".index(match[4]) + 1)


def typed(value: object) -> Any:
    """Reads a word as JSON or as a number such as 8k, if it is one. vLLM writes null as None."""
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    for read in (json.loads, human_int, float):
        with contextlib.suppress(ValueError, RecursionError):
            return read(value)
    return None if value == "None" else value


def _object(value: object) -> dict[str, Any]:
    found = typed(value)
    if not isinstance(found, dict):
        raise ValueError("takes a JSON object")
    return found


def number(key: str, scale: float = 1) -> Callable[[str], Keys]:
    def to_keys(text: str) -> Keys:
        value = typed(text)
        if type(value) not in (int, float):
            raise ValueError(f"takes a number, not {text!r:.40}")
        return {key: value * scale}

    return to_keys


def section(key: str) -> Callable[[str], Keys]:
    return lambda text: {f"{key}.{name}": value for name, value in _object(text).items()}


def media_folder(path: str) -> Keys:
    return {"media_folder": str(Path(path).absolute())} if path else {}


def generation_config(source: str) -> Keys:
    if source not in ("auto", "vllm"):
        raise ValueError("takes auto or vllm; give the values in --override-generation-config")
    return {"sampling.from_checkpoint": source == "auto"}


def no_files(is_on: bool) -> Keys:
    return dict.fromkeys(FILE_LIMITS.values(), 0) if is_on else {}


def file_limits(text: str) -> Keys:
    """Older model cards write `image=5,video=1`."""
    is_old_form = re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text)
    limits = dict(re.findall(r"(\w+)=(\d+)", text)) if is_old_form else _object(text)
    keys: Keys = {}
    for kind, limit in limits.items():
        if kind not in FILE_LIMITS:
            raise ValueError(f"takes image, video and audio, not {kind!r:.40}")
        # The sizes beside a count only shape the inputs with which vLLM measures its memory.
        count = limit.get("count") if isinstance(limit, dict) else typed(limit)
        if count is not None:
            keys[FILE_LIMITS[kind]] = count
    total = sum(count for count in keys.values() if isinstance(count, int))
    if total > Limits().media:
        keys["limits.media"] = total
    return keys


def adapters(modules: list[str]) -> Keys:
    keys: Keys = {}
    for module in filter(None, modules):
        described = typed(module)
        if isinstance(described, dict):
            name = described.get("name")
            source = described.get("path")
        else:
            name, _, source = module.partition("=")
        if not name or not source:
            raise ValueError("takes NAME=PATH, or JSON with a name and a path")
        keys[f"adapters.{name}"] = source
    return keys


def processor_options(text: str) -> Keys:
    """The config refuses, by its name, an option that `media` lacks."""
    options = _object(text)
    if isinstance(options.get("size"), dict):
        options |= options.pop("size")
    return {f"media.{name}": value for name, value in options.items()}


def video_options(text: str) -> Keys:
    options = _object(text)
    video = _object(options.pop("video", {}))
    if options:
        raise ValueError("takes only video's num_frames or fps")
    # With -1, vLLM reads every frame and leaves the choice to the model's processor, as we do.
    return {f"media.{name}": value for name, value in video.items() if value != -1}
