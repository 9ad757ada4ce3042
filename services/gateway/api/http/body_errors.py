"""Words a body's validation error in the request's own fields and values.

Pydantic's paths also name the branches of unions, and the long forms into which a validator has
put a short one. Neither is in the client's JSON, so each path is traced through that.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails, from_json

from triptych.services.gateway.request.errors import RequestError, invalid

Steps = tuple[int | str, ...]

MAX_BRANCHES = 8  # No union has more, so later errors are about other fields.
MAX_QUOTED_LENGTH = 40
MAX_NAME_LENGTH = 80
SECRET_FIELD = re.compile(r"(key|token|secret|password|authorization|salt|url)$", re.IGNORECASE)
SECRET_VALUE = re.compile(r"sk-|hf_|bearer |://", re.IGNORECASE)

# What a value must be, by Pydantic's type of error. The braces take that error's context.
EXPECTED = {
    "string_type": "a string",
    "string_unicode": "valid Unicode",
    **dict.fromkeys(
        ("int_type", "int_parsing", "int_parsing_size", "int_from_float"), "an integer"
    ),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    "finite_number": "a finite number",
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("list_type", "tuple_type"), "a list"),
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "an object"),
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    **dict.fromkeys(("too_short", "string_too_short"), "of length {min_length} or more"),
    **dict.fromkeys(("too_long", "string_too_long"), "of length {max_length} or less"),
    "literal_error": "{expected}",
    "union_tag_invalid": "one of {expected_tags}",
    "union_tag_not_found": "an object that has a {discriminator}",
    "value_error": "{error}",  # A validator's ValueError says what the value must be.
}


class Place(NamedTuple):
    """A value in the client's JSON, and the way to it."""

    steps: Steps
    value: Any


def explain(errors: Sequence[ErrorDetails], body: bytes | bytearray) -> RequestError:
    first = errors[0]
    if first["type"] == "json_invalid":
        return invalid("", f"the body is not JSON: {first['ctx']['error']}")
    document = from_json(body)
    placed = [(_locate(document, error), error) for error in errors]
    # A union has an error for each branch. The one that got furthest is the one that was meant.
    start = placed[0][0].steps
    within = [pair for pair in placed if pair[0].steps[: len(start)] == start]
    place, error = max(within, key=lambda pair: len(pair[0].steps))
    field = _field(place.steps)
    if error["type"] == "missing":
        return invalid(field, "is required")
    if error["type"] in ("extra_forbidden", "none_required"):
        return invalid(field, "is not supported")
    choices = dict.fromkeys(_expected(each) for at, each in within if at.steps == place.steps)
    subject = "" if field else "the body "
    if error["loc"][-1:] == ("[key]",):
        subject = "each key "
    return invalid(field, f"{subject}must be {' or '.join(choices)}, not {_describe(place)}")


def _locate(document: Any, error: ErrorDetails) -> Place:
    steps = error["loc"]
    if error["type"] == "missing":
        return Place((*_follow(document, steps[:-1]).steps, steps[-1]), None)
    if error["type"] == "union_tag_invalid":
        return _follow(document, (*steps, error["ctx"]["discriminator"].strip("'")))
    if steps[-1:] == ("[key]",):
        return Place(_follow(document, steps[:-2]).steps, error["input"])
    # If a validator has wrapped a list in another, one index is not the client's.
    indices = [at for at, step in enumerate(steps) if isinstance(step, int)]
    for candidate in (steps, *(steps[:at] + steps[at + 1 :] for at in indices)):
        place = _follow(document, candidate)
        if place.value == error["input"]:
            return place
    return _follow(document, steps)


def _follow(value: Any, steps: Steps) -> Place:
    """Takes the steps that the JSON has, and skips the others."""
    taken = []
    for step in steps:
        is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
        if is_index or (isinstance(value, dict) and step in value):
            taken.append(step)
            value = value[step]
    return Place(tuple(taken), value)


def _field(steps: Steps) -> str:
    names = (f"[{s}]" if isinstance(s, int) else f".{s[:MAX_NAME_LENGTH]}" for s in steps)
    return "".join(names).removeprefix(".")


def _expected(error: ErrorDetails) -> str:
    """It has no quotes, since the request log takes what is quoted for the client's text."""
    return EXPECTED.get(error["type"], "valid").format_map(error.get("ctx", {})).replace("'", "")


def _describe(place: Place) -> str:
    """Clients log errors and batches store them, so only a short, harmless value is quoted."""
    value = place.value
    if isinstance(value, list):
        return f"a list of {len(value)}" if value else "an empty list"
    if isinstance(value, dict):
        return "an object"
    names = [step for step in place.steps if isinstance(step, str)]
    is_secret = bool(names and SECRET_FIELD.search(names[-1]))
    if isinstance(value, str):
        if is_secret or len(value) > MAX_QUOTED_LENGTH or SECRET_VALUE.search(value):
            return f"a string of {len(value)} characters"
        return repr(value)
    text = json.dumps(value)
    is_number = value is not None and not isinstance(value, bool)
    return "a number" if is_number and (is_secret or len(text) > MAX_QUOTED_LENGTH) else text
