"""What a request has used, and how it ended."""

from dataclasses import dataclass, field

from triptych.protos.v1.inference_pb2 import Usage


@dataclass
class RequestResult:
    usage: Usage = field(default_factory=Usage)  # So far.
    outcome: str = "cancelled"  # Otherwise "ok", or the code of the request's error.
