"""The options of OpenAI's chats, which routes with a tolerant body refuse if they lack them."""

from typing import Any

from triptych.services.gateway.api.http.bodies import NO_OP_VALUES
from triptych.services.gateway.api.openai.request import ChatBody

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
