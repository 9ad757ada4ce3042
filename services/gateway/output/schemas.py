"""Prepares clients' JSON schemas for llguidance, which refuses any keyword that it lacks."""

import re
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

# Where a schema holds others: directly, in a list, or by name.
NESTED = (
    *("items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not"),
    *("allOf", "anyOf", "oneOf", "prefixItems", "if", "then", "else"),
)
NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
# To JSON Schema, any other format is an annotation.
FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
ANYTHING: tuple[Any, ...] = (True, {})
# Keywords, each with the values that every instance satisfies.
VACUOUS: dict[str, tuple[Any, ...]] = {
    "propertyNames": (*ANYTHING, {"type": "string"}),
    "unevaluatedProperties": ANYTHING,
    "unevaluatedItems": ANYTHING,
    "uniqueItems": (False,),
    "minProperties": (0,),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
    "nullable": (False,),
}
ANNOTATIONS = ("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "example")
LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # With back-references and word boundaries.


def without_vacuous_keywords(schema: Json) -> Json:
    """Returns a schema that accepts the same values."""
    return _without(schema, _is_vacuous)


def without_look_arounds(schema: Json) -> Json:
    """Drops the patterns that no automaton can follow, as Zod's for an email address."""
    return _without(
        schema, lambda key, value: key == "pattern" and bool(LOOK_AROUND.search(str(value)))
    )


def without_patterns(schema: Json) -> Json:
    return _without(schema, lambda key, _: key in ("pattern", "patternProperties", "format"))


def _is_vacuous(key: str, value: Any) -> bool:
    annotates = (
        key in ANNOTATIONS or key.startswith("x-") or (key == "format" and value not in FORMATS)
    )
    return annotates or value in VACUOUS.get(key, ())


def _without(schema: Json, drops: Callable[[str, Any], bool]) -> Json:
    return rewritten(schema, lambda each: {k: v for k, v in each.items() if not drops(k, v)})


def rewritten(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Applies `change`, which must return a new object, to a schema and all those within it."""

    def inner(value: Any) -> Any:
        if isinstance(value, list):
            return [inner(item) for item in value]
        return rewritten(value, change) if isinstance(value, dict) else value

    kept = change(schema)
    for key, value in kept.items():
        if key in NESTED:
            kept[key] = inner(value)
        elif key in NAMED and isinstance(value, dict):
            kept[key] = {name: inner(item) for name, item in value.items()}
    return kept
