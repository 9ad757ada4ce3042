"""What a request has used, and how it ended."""

from dataclasses import dataclass, field

from triptych.protos.v1.inference_pb2 import Usage
from triptych.services.runtime.measurements import Verdict


@dataclass
class RequestResult:
    """A request's usage so far, and the outcome under which it is counted."""

    usage: Usage = field(default_factory=Usage)
    outcome: str = "cancelled"  # It becomes "ok", or an error's code, unless the client leaves.
    media_rows: int = 0  # In the embeddings of all its units.
    max_tokens: int = 0  # The most that its answers may have together.
    # By time.monotonic. The first is 0 until there is a token.
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    choices: int = 1
    ended: bool = False
    verdict: Verdict | None = None  # None if it runs, has no SLO, or says nothing of the pools.
