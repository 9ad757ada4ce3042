"""Every task that a call can run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from triptych.runners.interface.task import Task
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.tasks.embed import EmbedTask
from triptych.services.gateway.tasks.generate import GenerateTask, count_choices
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.gateway.tasks.rerank import RerankTask, rerank, score
from triptych.services.gateway.tasks.transcribe import TranscribeTask


class TaskRequest(Protocol):
    """The fields that the request messages of all tasks share."""

    model: str
    priority: int
    background: bool
    cache_salt: str


Handler = TypeVar("Handler", bound=TaskHandler[Any])
Request = TypeVar("Request", bound=TaskRequest)
Result = TypeVar("Result")


@dataclass(frozen=True)
class TaskEntry(Generic[Handler, Request, Result]):
    """A task, which joins TASKS as it is defined."""

    needs: Task  # A model serves the task if its family lists this.
    handler: type[Handler]  # Entries with the same handler share one instance of it.
    run: Callable[[Handler, Request, RequestContext], Awaitable[Result]]
    rpc: str = ""  # The unary method of the gRPC service Inference that runs the task, if any.
    choices: Callable[[Request], int] = lambda _: 1  # Admission counts it as so many requests.
    # It takes this entry's place on a model that has its `needs`, once that model has been chosen.
    otherwise: "TaskEntry[Any, Request, Result] | None" = None

    def __post_init__(self) -> None:
        TASKS.append(self)


TASKS: list[TaskEntry[Any, Any, Any]] = []

GENERATE = TaskEntry(
    Task.GENERATE, GenerateTask, GenerateTask.generate, rpc="Generate", choices=count_choices
)
GENERATE_STREAM = TaskEntry(Task.GENERATE, GenerateTask, GenerateTask.begin, choices=count_choices)
TOKENIZE = TaskEntry(Task.GENERATE, GenerateTask, GenerateTask.tokenize, rpc="Tokenize")
DETOKENIZE = TaskEntry(Task.GENERATE, GenerateTask, GenerateTask.detokenize)
ENCODE = TaskEntry(Task.GENERATE, GenerateTask, GenerateTask.encode, rpc="Encode")
TRANSCRIBE = TaskEntry(
    Task.TRANSCRIPTION, TranscribeTask, TranscribeTask.transcribe, rpc="Transcribe"
)
TRANSCRIBE_STREAM = TaskEntry(Task.TRANSCRIPTION, TranscribeTask, TranscribeTask.begin)
TRANSCRIBE_REALTIME = TaskEntry(Task.REALTIME, TranscribeTask, TranscribeTask.begin_realtime)
EMBED = TaskEntry(Task.EMBED, EmbedTask, EmbedTask.embed, rpc="Embed")
RERANK_BY_SIMILARITY = TaskEntry(Task.EMBED, EmbedTask, rerank)
RERANK = TaskEntry(Task.RERANK, RerankTask, rerank, rpc="Rerank", otherwise=RERANK_BY_SIMILARITY)
SCORE_BY_SIMILARITY = TaskEntry(Task.EMBED, EmbedTask, score)
SCORE = TaskEntry(Task.RERANK, RerankTask, score, rpc="Score", otherwise=SCORE_BY_SIMILARITY)
