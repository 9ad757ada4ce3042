"""What a model version builds for each task that it serves."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from triptych.protos.v1.inference_pb2 import ModelInfo
from triptych.runners.execution.family import ModelFamily
from triptych.services.config.settings import Settings
from triptych.services.gateway.pipeline.generation import Pipeline

Family = TypeVar("Family", bound=ModelFamily)


@dataclass
class TaskHandler(Generic[Family]):
    """Serves one or more tasks on one version of a model.

    Each of its tasks is a method that takes a request and its RequestContext.
    """

    family: Family
    settings: Settings
    info: ModelInfo
    pipeline: Pipeline

    def open(self) -> None:
        """Loads what requests share, and fills in the handler's fields of `info`. It may block."""

    async def close(self) -> None:
        """Frees the handler's resources, once its version's last request has ended."""
