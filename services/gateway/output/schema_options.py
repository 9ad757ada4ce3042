"""Takes a JSON schema apart into options of one type each, with no $ref, allOf or anyOf on top."""

import json
from typing import Any
from urllib.parse import unquote

from triptych.services.gateway.output.schemas import Json, rewritten

TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# The keywords that `options` works into the others, and those that constrain nothing.
RESOLVED = ("$ref", "allOf", "anyOf", "oneOf", "const")
NOTES = (
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
)
MAX_OPTIONS = 256
# References can make a schema grow exponentially. So the work has a bound: this many characters
# may be read for each one in the schema.
WORK_PER_CHARACTER = 64


class OnlyJsonError(Exception):
    """This part of a schema can be enforced, if at all, only on a value written as JSON."""


class SchemaOptions:
    """Reads the parts of one schema. A malformed one raises any of Python's usual errors."""

    def __init__(self, root: Json, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._work_left = WORK_PER_CHARACTER * (len(json.dumps(root)) + 64)

    def spend(self, schema: Any) -> str:
        """Returns a schema's text, and counts that as work."""
        self._work_left -= len(text := json.dumps(schema))
        if self._work_left < 0:
            raise OverflowError("the schema grows too much")
        return text

    def options(self, schema: Json | bool) -> list[Json]:
        """Returns schemas that together accept the same values. Each has one "type"."""
        options = []
        for flat in self._flatten(schema):
            types = _types(flat)
            for name in TYPES:
                if name not in types or (name == "integer" and "number" in types):
                    continue
                option = flat | {"type": name}
                if "enum" in flat:
                    option["enum"] = [v for v in flat["enum"] if type(v) in TYPES[name]]
                if option.get("enum") != []:
                    options.append(option)
        return options

    def standalone(self, schema: Json) -> Json:
        """Returns a part of the schema, with a copy of whatever it refers to."""
        numbers: dict[str, int] = {}
        unread: list[str] = []

        def relink(each: Json) -> Json:
            each = {key: value for key, value in each.items() if key not in NOTES}
            if "$ref" in each:
                if (reference := each["$ref"]) not in numbers:
                    numbers[reference] = len(numbers)
                    unread.append(reference)
                each["$ref"] = f"#/$defs/{numbers[reference]}/allOf/0"
            self.spend(each)
            return each

        schema = rewritten(schema, relink)
        definitions = {}
        for index, reference in enumerate(unread):  # The list grows meanwhile.
            definitions[str(index)] = rewritten({"allOf": [self._resolve(reference)]}, relink)
        return schema | {"$defs": definitions} if definitions else schema

    def _resolve(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        found: Any = {"#": self._root}[start]
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
        return found

    def _flatten(self, schema: Json | bool) -> list[Json]:
        if isinstance(schema, bool):
            return [{}] if schema else []
        if self._strict and "oneOf" in schema:  # llguidance knows when its choices overlap.
            raise OnlyJsonError
        flat = [{key: value for key, value in schema.items() if key not in (*RESOLVED, *NOTES)}]
        self.spend(flat)
        # The value must meet one schema in each of these groups.
        groups = [[each] for each in schema.get("allOf", ())]
        groups += (schema[key] for key in ("anyOf", "oneOf") if key in schema)
        if "$ref" in schema:
            groups.append([self._resolve(schema["$ref"])])
        if "const" in schema:
            groups.append([{"enum": [schema["const"]]}])
        for group in groups:
            choices = [choice for each in group for choice in self._flatten(each)]
            if len(flat) * len(choices) > MAX_OPTIONS:
                raise OnlyJsonError
            flat = [_both(one, other) for one in flat for other in choices]
            self.spend(flat)
        return flat


def _types(schema: Json) -> set[str]:
    stated = schema.get("type", TYPES)
    types = {stated} if isinstance(stated, str) else set(stated)
    if not types.issubset(TYPES):
        raise OnlyJsonError
    return types | {"integer"} if "number" in types else types


def _both(one: Json, other: Json) -> Json:
    """A schema of the values that meet two schemas, in the cases where that is simple."""
    for a, b in ((one, other), (other, one)):
        unlisted = b.get("properties", {}).keys() - a.get("properties", {}).keys()
        if ("additionalProperties" in a and unlisted) or ("items" in a and "prefixItems" in b):
            raise OnlyJsonError
    both = one | other
    for key in one.keys() & other.keys():
        mine = one[key]
        theirs = other[key]
        if key == "type":
            both[key] = sorted(_types(one) & _types(other))
        elif key == "required":
            both[key] = [*mine, *theirs]
        elif key == "properties":
            shared = {name: {"allOf": [mine[name], theirs[name]]} for name in mine.keys() & theirs}
            both[key] = mine | theirs | shared
        elif mine != theirs:
            raise OnlyJsonError
    return both
