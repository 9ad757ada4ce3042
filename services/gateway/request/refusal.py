"""An error's field and cause, in a form that may be logged.

An error is written for the client, so it can quote the request. The log must not.
"""

import re
from dataclasses import dataclass
from typing import Self

from triptych.protos.v1.inference_pb2 import Constraint
from triptych.services.gateway.request.errors import RequestError

HIDDEN = "?"
MAX_LENGTH = 300
# The causes of these errors hold only the server's own words and figures.
UNQUOTING_CODES = ("overloaded", "rate_limit_exceeded", "timeout", "request_too_large")
# The grammar compiler's errors come under these fields, and quote a grammar in no fixed form.
GRAMMAR_FIELDS = ("tools", *Constraint.DESCRIPTOR.fields_by_name)

# One step of a field's path, as the APIs spell theirs. A client can send any other name.
_FIELD_NAME = re.compile(r"[a-z_]{1,40}(\[\d{1,9}\])*")
# A string's repr, which may have been cut short. An apostrophe within a word opens none.
_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?:\\.|(?!\1).)*(?:\1|$)""", re.DOTALL)
# A library's or a template's message follows a colon.
_FOREIGN_MESSAGE = re.compile(r"(: |\n).*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Refusal:
    field: str
    cause: str

    @classmethod
    def of(cls, error: RequestError) -> Self:
        names = [name if _FIELD_NAME.fullmatch(name) else HIDDEN for name in error.field.split(".")]
        field = ".".join(names) if error.field else ""
        return cls(field=field[:MAX_LENGTH], cause=_loggable_cause(error)[:MAX_LENGTH])


def _loggable_cause(error: RequestError) -> str:
    cause = str(error)
    if error.field:
        cause = cause.removeprefix(f"{error.field}: ")
    if error.code in UNQUOTING_CODES:
        return cause
    if error.field in GRAMMAR_FIELDS and not cause.startswith(("must ", "cannot be used ")):
        return "cannot be enforced"
    # The rest would be cut anyway, and a client can make a cause long.
    unquoted = _QUOTED.sub(HIDDEN, cause[: 4 * MAX_LENGTH])
    return _FOREIGN_MESSAGE.sub("", unquoted)
