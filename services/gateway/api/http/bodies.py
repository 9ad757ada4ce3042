"""The bases of all request bodies, and how a body's JSON is read."""

from collections.abc import Callable, Mapping
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)

from triptych.services.gateway.api.http.body_errors import MAX_BRANCHES, explain
from triptych.services.gateway.request.errors import invalid

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
UInt32 = Annotated[int, Field(ge=0, lt=2**32)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]

# Options that Triptych lacks, each with the values that ask for nothing. Clients often send those.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "background": (False,),
    "truncation": ("disabled",),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "return_token_strs": (False,),
    "function_call": ("none", "auto"),  # Functions themselves are refused.
    "include_obfuscation": (False,),
}
# An empty list or object asks for nothing either, unless it turns a feature on with its defaults.
EMPTY_VALUES: tuple[Any, ...] = ([], {})
ON_WHEN_EMPTY = ("audio", "web_search_options")


class StrictModel(BaseModel):
    """A JSON object in which null means unset, and an unsupported field is refused by name."""

    # Frozen, so that Pydantic need not copy a default for every request.
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Fields that are accepted and dropped, since they never change an answer.
    ignored_fields: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {k: v for k, v in data.items() if v is not None and k not in cls.ignored_fields}
        return {k: v for k, v in given.items() if not cls._asks_for_nothing(k, v)}

    @classmethod
    def _asks_for_nothing(cls, name: str, value: Any) -> bool:
        if value not in EMPTY_VALUES or name in ON_WHEN_EMPTY:
            return value in NO_OP_VALUES.get(name, ())
        return not any(
            name == (field.alias or own_name) and field.annotation is not NoneType
            for own_name, field in cls.model_fields.items()
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> Any:
        """Adds what `_drop_no_op_fields` accepts: nulls, and fields that are dropped."""
        schema = handler.resolve_ref_schema(handler(core))
        fields = schema["properties"]
        null = {"type": "null"}
        nothing = {"enum": [*EMPTY_VALUES, None]}
        for name in fields.keys() - schema.get("required", ()):
            unsupported = fields[name].get("type") == "null" and name not in ON_WHEN_EMPTY
            fields[name] = nothing if unsupported else {"anyOf": [fields[name], null]}
        fields |= {name: {"description": "Accepted and unused."} for name in cls.ignored_fields}
        if schema.get("additionalProperties") is False:
            schema["additionalProperties"] = nothing
            no_ops = {
                f"^{name}$": {"enum": [*values, *EMPTY_VALUES, None]}
                for name, values in NO_OP_VALUES.items()
                if name not in fields
            }
            schema["patternProperties"] = no_ops | {f"^{name}$": null for name in ON_WHEN_EMPTY}
        return schema


class OpenModel(StrictModel):
    """An object on which clients keep fields of their own, such as `id` or `cache_control`."""

    model_config = ConfigDict(extra="ignore", frozen=True)


class CommonBody(StrictModel):
    """The fields that the bodies of all inference routes have."""

    ignored_fields: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "safety_identifier", "store"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    model: str = ""
    priority: Int32 = 0
    cache_salt: str = ""
    service_tier: Literal["auto", "default", "standard_only", "flex"] = "auto"

    def common(self) -> Json:
        return {
            "model": self.model,
            "priority": self.priority,
            "cache_salt": self.cache_salt,
            "background": self.service_tier == "flex",
        }


class TolerantBody(CommonBody):
    """A body that coding agents send, to which their makers often add fields. An unknown top-level
    field is ignored, unless it is among `refused_fields`."""

    model_config = ConfigDict(extra="allow", frozen=True)
    # Fields that are known to change an answer, each with the values that ask for nothing.
    refused_fields: ClassVar[Mapping[str, tuple[Any, ...]]]
    service_tier: str = "auto"  # type: ignore[assignment]  # Any tier but "flex" is live.

    def check_unknown_fields(self) -> int:
        """Returns how many fields are ignored. Raises RequestError for one that may not be."""
        unknown = self.model_extra or {}
        for name, value in unknown.items():
            no_ops = self.refused_fields.get(name)
            if no_ops is not None and value not in (*no_ops, *EMPTY_VALUES, ""):
                raise invalid(name, "is not supported")
        return len(unknown.keys() - self.refused_fields.keys())


class PoolingBody(CommonBody):
    """The fields that embedding and reranking share."""

    # As in vLLM, -1 is the context length.
    truncate_prompt_tokens: Annotated[Int32, Field(ge=-1)] = 0

    @model_validator(mode="before")
    @classmethod
    def _refuse_left_truncation(cls, data: Any) -> Any:
        """StrictModel drops "left", which is how a prompt is cut. These are cut at the end."""
        cuts = isinstance(data, dict) and data.get("truncate_prompt_tokens")
        if cuts and data.get("truncation_side") == "left":
            raise invalid("truncation_side", "is not supported; a text is cut at its end")
        return data


Body = TypeVar("Body", bound=StrictModel)


def read_body(kind: type[Body], body: bytes | bytearray) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)[:MAX_BRANCHES]
    raise explain(errors, body)


def widened(expand: Callable[[str], object], accepted: Any) -> BeforeValidator:
    """For a field that clients may also write as a string, which `expand` puts in its long form."""
    is_list = isinstance(expand(""), list)
    neither = (int, float, dict if is_list else list)

    def widen(value: object) -> object:
        if isinstance(value, str):
            return expand(value)
        if isinstance(value, neither):
            raise ValueError("a string or a list" if is_list else "a string or an object")
        return value

    return BeforeValidator(widen, json_schema_input_type=accepted)


def text_as(kind: str) -> Callable[[str], object]:
    return lambda text: [{"type": kind, "text": text}]


def wrapped_in(key: str) -> Callable[[str], object]:
    return lambda text: {key: text}
