"""The kinds of request that a model can serve."""

from enum import StrEnum


class Task(StrEnum):
    GENERATE = "generate"
    TRANSCRIPTION = "transcription"
    REALTIME = "realtime"
    EMBED = "embed"
    RERANK = "rerank"
