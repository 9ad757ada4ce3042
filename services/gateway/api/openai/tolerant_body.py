"""The base of the bodies that coding agents send, to which their makers often add fields."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict

from triptych.services.gateway.api.openai.messages import NO_OP_VALUES
from triptych.services.gateway.api.openai.request import ChatBody, CommonBody
from triptych.services.gateway.request.errors import invalid

# A chat's options change an answer, so a route that lacks one must refuse it. These few do not.
_CHAT_LABELS = ("request_id", "prediction", "stream_options")
_CHAT_OPTIONS: dict[str, tuple[Any, ...]] = {
    name: (field.default,)
    for name, field in ChatBody.model_fields.items()
    if name not in _CHAT_LABELS
}
_OTHER_OPTIONS = ("best_of", "echo", "suffix", "modalities", "use_beam_search")
# Fields that are known to change an answer, each with the values that ask for nothing.
GENERATION_OPTIONS: dict[str, tuple[Any, ...]] = {
    **_CHAT_OPTIONS,
    **{name: NO_OP_VALUES[name] for name in _OTHER_OPTIONS},
    "n": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "functions": (),
}


class TolerantBody(CommonBody):
    """A body whose unknown top-level fields are ignored, unless they are among `refused_fields`."""

    model_config = ConfigDict(extra="allow", frozen=True)
    refused_fields: ClassVar[Mapping[str, tuple[Any, ...]]] = GENERATION_OPTIONS

    def check_unknown_fields(self) -> int:
        """Returns how many fields are ignored. Raises RequestError for one that may not be."""
        ignored = 0
        for name, value in (self.model_extra or {}).items():
            if name not in self.refused_fields:
                ignored += 1
            elif value not in (*self.refused_fields[name], [], {}, ""):
                raise invalid(name, "is not supported")
        return ignored
