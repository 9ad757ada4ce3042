"""Writes the grammar that holds a tool's arguments to its schema, in the model's own syntax.

llguidance enforces schemas only on JSON. For other syntaxes the rules are written here, and what
they cannot express is written as JSON instead: one value, or all the arguments. So no keyword goes
unenforced for the syntax's sake. argument_reader.py reads either form anywhere.
"""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from triptych.services.gateway.output.lark import ANY_BYTES, Rules, json_value, quoted, regex
from triptych.services.gateway.output.raw_strings import SCALARS, other_values, string_expression
from triptych.services.gateway.output.schema_options import OnlyJsonError, SchemaOptions
from triptych.services.gateway.output.schemas import (
    Json,
    without_look_arounds,
    without_vacuous_keywords,
)
from triptych.services.gateway.request.output_format import (
    ArgumentSyntax,
    ArgumentTypes,
    TaggedArguments,
)
from triptych.services.tokenizer.tokenizer import Tokenizer

Schema = Json | bool

KEYWORDS = {
    *("type", "enum", "properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
    *("format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
# llguidance enforces these too. It skips any other, or refuses it in a strict tool.
JSON_KEYWORDS = {"patternProperties", "minProperties", "maxProperties", "additionalItems"}
MAX_KEYS = 64  # A rule's parameter has a bit for each key that has been written.
# For a malformed schema, llguidance words the error.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class ArgumentGrammar:
    """The Lark rules for one tool's arguments, and the name of the first."""

    rule: str
    lines: list[str]
    types: ArgumentTypes = field(default_factory=dict)


def argument_grammar(
    name: str, schema: Json, strict: bool, syntax: ArgumentSyntax, tokenizer: Tokenizer
) -> ArgumentGrammar:
    schema = without_vacuous_keywords(schema if strict else without_look_arounds(schema))
    schema = schema | {"type": "object"}
    prefix = f"tool_{name.encode().hex()}"
    with contextlib.suppress(OnlyJsonError, *MALFORMED):
        rules = Rules(tokenizer, prefix)
        if isinstance(syntax, TaggedArguments):
            return _TaggedWriter(rules, schema, strict, syntax).write()
        if syntax:
            return _BareKeyWriter(rules, schema, strict, syntax.quote).write()
    rules = Rules(tokenizer, prefix)
    return ArgumentGrammar(rules.add(json_value(schema, strict)), rules.lines)


class _Writer:
    """What the writers of both syntaxes share. A rule of "" stands for no value at all."""

    key_pattern: str

    def __init__(self, rules: Rules, root: Json, strict: bool) -> None:
        self._rules = rules
        self._root = root
        self._strict = strict
        self._schemas = SchemaOptions(root, strict)

    def _json(self, schema: Json) -> str:
        return self._rules.add(json_value(self._schemas.standalone(schema), self._strict))

    def _check(self, option: Json) -> None:
        others = option.keys() - KEYWORDS
        is_constant = "enum" in option and option["type"] in ("object", "array")
        if (others and self._strict) or others & JSON_KEYWORDS or is_constant:
            raise OnlyJsonError

    def _word(self, option: Json) -> str:
        """A boolean or null, as JSON or Python spells it."""
        self._check(option)
        values = option.get("enum", [None] if option["type"] == "null" else [True, False])
        words = {"null" if value is None else str(value).lower() for value in values}
        return " | ".join(map(quoted, sorted(words | set(map(str, values)))))

    def _members(
        self, option: Json, values: Mapping[str | None, str], around: tuple[str, str], comma: str
    ) -> str:
        """An object's keys in any order, each once, and then any that the schema does not name.

        `values` has the rule for each key's value, and `around` what is written around a key.
        """
        rules = self._rules
        required = list(dict.fromkeys(option.get("required", ())))
        named = [key for key in values if key is not None]
        keys = required + [key for key in named if values[key] and key not in required]
        if not all(re.fullmatch(self.key_pattern, key) and values[key] for key in keys):
            raise OnlyJsonError
        before, after = map(rules.literal, around)
        items = [rules.add(f"{before} {quoted(key)} {after} {values[key]}") for key in keys]
        firsts = [] if required else ['""']
        others = '""'
        if values[None]:
            unnamed = f" & ~({' | '.join(map(quoted, named))})" if named else ""
            key = rules.terminal(regex(self.key_pattern) + unnamed)
            item = rules.add(f"{before} {key} {after} {values[None]}")
            others = rules.add(f"({comma} {item})*")
            firsts += [] if required else [f"{item} {others}"]
        if items:
            rest = rules.new_name()
            ways = [others + (f" %if is_ones([0:{len(required)}])" if required else "")]
            for bit, item in enumerate(items):
                firsts.append(f"{item} {rest}::{1 << bit:#x}")
                ways.append(f"{comma} {item} {rest}::set_bit({bit}) %if bit_clear({bit})")
            rules.add("\n  | ".join(ways), "::_", rest)
        return rules.add(" | ".join(firsts))


def _keys(*options: Json) -> list[str | None]:
    """The keys that these objects name, and then None, which stands for any other."""
    named = (key for o in options for key in (*o.get("properties", ()), *o.get("required", ())))
    if len(keys := dict.fromkeys(named)) > MAX_KEYS:
        raise OnlyJsonError
    return [*keys, None]


def _schema_of(option: Json, key: str | None) -> Schema:
    found: Schema = option.get("properties", {}).get(key, option.get("additionalProperties", True))
    return found


class _TaggedWriter(_Writer):
    """Writes the rules for TaggedArguments, and finds the types by which to read them."""

    key_pattern = '[^\n<>"]+'

    def __init__(self, rules: Rules, root: Json, strict: bool, tags: TaggedArguments) -> None:
        super().__init__(rules, root, strict)
        self._tags = tags

    def write(self) -> ArgumentGrammar:
        options = self._schemas.options(self._root)
        ways = []
        # The parser cannot know which option a call follows, so a key is read alike in all.
        keys = _keys(*options)
        types = {key: self._types([_schema_of(o, key) for o in options]) for key in keys}
        for option in options:
            self._check(option)
            values = {key: self._value(_schema_of(option, key), types[key]) for key in keys}
            around = self._tags.key_start, self._tags.value_start
            ways.append(self._members(option, values, around, ""))
        if not ways:
            raise OnlyJsonError
        return ArgumentGrammar(self._rules.add(" | ".join(ways)), self._rules.lines, types)

    def _types(self, schemas: list[Schema]) -> frozenset[str]:
        """The types of a key's values, or none if even its strings must be written as JSON."""
        try:
            options = [option for schema in schemas for option in self._schemas.options(schema)]
            for option in options:
                if option["type"] in ("string", "boolean", "null"):
                    self._check(option)
                if option["type"] == "string":
                    string_expression(option)
        except OnlyJsonError:
            return frozenset()
        return frozenset(option["type"] for option in options)

    def _value(self, schema: Schema, types: frozenset[str]) -> str:
        rules = self._rules
        end = self._tags.value_end
        if schema is False:
            return ""
        if not types:
            return f"{self._json({'allOf': [schema]})} {rules.literal(end)}"
        strings = []
        ways = []
        as_json = []
        for option in self._schemas.options(schema):
            if option["type"] == "string":
                strings.append(string_expression(option))
            elif option["type"] in ("boolean", "null"):
                ways.append(self._word(option))
            else:
                as_json.append(option)
        ways += [self._json({"anyOf": as_json})] if as_json else []
        ways = [f"({' | '.join(ways)}) {rules.literal(end)}"] if ways else []
        if strings:
            text = " | ".join(strings)
            mark = end.rstrip()
            if others := other_values(types, end):
                alone = [regex(SCALARS[name]) for name in SCALARS if name in types]
                mistakable = " | ".join([f"{regex(others)} {ANY_BYTES}", *alone])
                text = f"({text}) & ~({mistakable})"
            ways.append(f"{rules.closed_by(mark, text)} {rules.literal(end[len(mark) :])}")
        return rules.add(" | ".join(ways)) if ways else ""


class _BareKeyWriter(_Writer):
    """Writes the rules for BareKeyArguments, whose syntax holds at every depth."""

    key_pattern = r'[^\s<>"{}:,][^\n<>{}:,]*'

    def __init__(self, rules: Rules, root: Json, strict: bool, quote: str) -> None:
        super().__init__(rules, root, strict)
        self._quote = quote
        self._names: dict[str, str] = {}  # Each schema's rule, so that one may refer to itself.

    def write(self) -> ArgumentGrammar:
        if not (rule := self._value(self._root)):
            raise OnlyJsonError
        return ArgumentGrammar(rule, self._rules.lines)

    def _value(self, schema: Schema) -> str:
        if schema is False:
            return ""
        if (text := self._schemas.spend(schema)) not in self._names:
            name = self._names[text] = self._rules.new_name()
            try:
                body = " | ".join(map(self._option, self._schemas.options(schema)))
            except OnlyJsonError:
                body = ""
            self._rules.add(body or self._json({"allOf": [schema]}), name=name)
        return self._names[text]

    def _option(self, option: Json) -> str:
        rules = self._rules
        kind = option["type"]
        self._check(option)
        if kind == "string":
            text = rules.closed_by(self._quote, string_expression(option))
            return f"{rules.literal(self._quote)} {text}"
        if kind == "object":
            values = {key: self._value(_schema_of(option, key)) for key in _keys(option)}
            members = self._members(option, values, ("", ":"), '","')
            return f'"{{" {members} "}}"'
        if kind == "array":
            return f'"[" {self._elements(option)} "]"'
        return self._word(option) if kind in ("boolean", "null") else self._json(option)

    def _elements(self, option: Json) -> str:
        least = int(option.get("minItems", 0))
        most = option.get("maxItems")
        if isinstance(option.get("items"), list):
            raise OnlyJsonError
        item = self._value(option.get("items", True))
        firsts = (list(map(self._value, option.get("prefixItems", ()))) or [item])[:most]
        most = most if item else len(firsts)
        if not all(firsts) or (most is not None and least > most):
            raise OnlyJsonError
        rest = ""
        count = len(firsts)
        if most != count:
            rest = f'("," {item}){{{max(0, least - count)},{"" if most is None else most - count}}}'
        for index in reversed(range(count)):
            comma = '","' if index else ""
            rest = self._rules.add(f"{comma} {firsts[index]} {rest}") + (
                "?" if index >= least else ""
            )
        return rest
