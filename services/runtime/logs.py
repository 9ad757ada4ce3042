"""Where Triptych's own log lines go. No line may hold a prompt, media or a key."""

import json
import logging
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

# In a container, Ray keeps its workers' output in files that the container's log does not show.
LOG_FILE = "TRIPTYCH_LOG_FILE"
_BARE_VALUE = re.compile(r"[\w.:/+@-]*", re.ASCII)


def fields(**values: object) -> dict[str, object]:
    """Structured fields for a log line, to be passed as the call's `extra`."""
    return {"fields": values}


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each field that is a dict by its items, named `field.item`."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, dict):
            for item, item_value in value.items():
                flat[f"{name}.{item}"] = item_value
        else:
            flat[name] = value
    return flat


def _text_value(value: object) -> str:
    """Writes any but a plain word as a JSON string, in which nothing can pass for another field."""
    text = str(value)
    if _BARE_VALUE.fullmatch(text):
        return text
    return json.dumps(text).replace("=", r"\u003d")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        values = flatten(getattr(record, "fields", {}))
        pairs = (f" {name}={_text_value(value)}" for name, value in values.items())
        return super().formatMessage(record) + "".join(pairs)


class _Json(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = {"replica": source} if source else {}

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | self._source | getattr(record, "fields", {}))


def configure_logging(form: str = "text", source: str = "") -> None:
    """Sets up this process's log. `source` names its replica, if it has only one."""
    path = os.environ.get(LOG_FILE)
    handler = logging.FileHandler(path) if path else logging.StreamHandler()
    prefix = f"{source}: " if source else ""
    pattern = f"%(asctime)s %(levelname)s {prefix}%(message)s"
    handler.setFormatter(_Json(source) if form == "json" else _Text(pattern, "%H:%M:%S"))
    logger = logging.getLogger("triptych")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
