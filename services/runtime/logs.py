"""Where Triptych's own log lines go. No line may hold a prompt, media or a key."""

import json
import logging
import os
from datetime import UTC, datetime

# In a container, Ray keeps its workers' output in files that the container's log does not show.
LOG_FILE = "TRIPTYCH_LOG_FILE"


def fields(**values: object) -> dict[str, object]:
    """Structured fields for a log line, to be passed as the call's `extra`."""
    return {"fields": values}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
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
    pattern = f"%(asctime)s %(levelname)s {source and source + ': '}%(message)s"
    handler.setFormatter(_Json(source) if form == "json" else _Text(pattern, "%H:%M:%S"))
    logger = logging.getLogger("triptych")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
