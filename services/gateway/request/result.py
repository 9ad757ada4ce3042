"""What a request has used, and how it ended."""

from collections import defaultdict
from dataclasses import dataclass, field

from triptych.protos.v1.inference_pb2 import Usage
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.refusal import Refusal
from triptych.services.runtime.measurements import Verdict


@dataclass
class RequestResult:
    """A request's usage so far, and the tenant and outcome under which it is counted."""

    tenant: str = ""  # A name, never a key.
    background: bool = False
    usage: Usage = field(default_factory=Usage)
    # The part of `usage` that a resumed stream brought with it, which is not billed again.
    resumed_usage: Usage = field(default_factory=Usage)
    pool_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    outcome: str = "cancelled"  # It becomes "ok", or an error's code, unless the client leaves.
    refusal: Refusal | None = None
    reply_headers: dict[str, str] = field(default_factory=dict)  # For a successful HTTP reply.
    media_rows: int = 0  # In the embeddings of all its units.
    max_tokens: int = 0  # The most that its answers may have together.
    # By time.monotonic. The first is 0 until there is a token.
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    choices: int = 1
    is_paced_by_client: bool = False  # Its tokens wait for someone to speak, so no SLO times them.
    ended: bool = False
    verdict: Verdict | None = None  # None if it runs, has no SLO, or says nothing of the pools.

    def charge(self, pool: str, seconds: float) -> None:
        """Bills a pool's time. Callers must bill work that requests share only once in all."""
        self.pool_seconds[pool] += seconds

    def fail(self, error: RequestError) -> None:
        """The result does not keep the error, whose traceback would keep the request's body."""
        self.outcome = error.code
        self.refusal = Refusal.of(error)
