"""What a request has used, and how it ended."""

from dataclasses import dataclass, field

from triptych.protos.v1.inference_pb2 import Usage


@dataclass
class RequestResult:
    """A request's usage so far, and the outcome under which it is counted."""

    usage: Usage = field(default_factory=Usage)
    outcome: str = "cancelled"  # It becomes "ok", or an error's code, unless the client leaves.
