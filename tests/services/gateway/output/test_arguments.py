"""In every syntax, a call that the grammar allows becomes JSON that fits the tool's schema."""

import asyncio
import json
import random
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import chat_templates, tiny
from support.conversations import ASKS, says
from support.schemas import SCHEMAS, SMALL, WORD, closed
from triptych.protos.internal.lm_pb2 import SampledToken
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.output.argument_grammar import argument_grammar
from triptych.services.gateway.output.constraints import checked_grammar
from triptych.services.gateway.output.parser import OutputParser, OutputSection
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.prompt.chat_format import ChatFormat
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.tokenizer.grammars import GrammarCompiler
from triptych.services.tokenizer.tokenizer import Tokenizer

END = tiny.SPECIAL.index(chat_templates.END)
TEXT = {"type": "string"}
HAZARDS = [
    *("<", "</", "\n", "\n</parameter", "</arg_value", '<|"', '"', "\\", " ", "é🚀", "x"),
    *("{", "}", "[", "]", ",", ":", "7", "-1.5", "null", "None", "True", "false"),
]


class Model:
    """A template's syntax, with the grammars and the parser that the gateway would use for it."""

    def __init__(self, folder, template, words):
        words.save_pretrained(folder)
        (folder / "config.json").write_text('{"model_type": "llama"}')
        family = chat_templates.stand_in_family(folder)
        self.tokenizer = Tokenizer(family.checkpoint)
        self.chat = ChatFormat(family, self.tokenizer, template)
        self.grammars = GrammarCompiler(family.checkpoint, self.tokenizer.size)

    async def write(self, function):
        return function()

    async def validate(self, grammar):
        self.grammars.start(grammar)
        return grammar

    def prepare(self, tools, strict=False, single=False):
        chat = SimpleNamespace(allowed_tools={name: (s, strict) for name, s in tools.items()})
        request = SimpleNamespace(
            conversation=chat, constraint=None, must_call=True, single_call=single
        )
        form = OutputFormat(None, False, self.chat.native_syntax, list(tools), text_or_calls=True)
        return asyncio.run(checked_grammar(request, form, self.tokenizer, self))

    def written(self, calls):
        """The calls, as the template writes them."""
        made = [{"id": "a", "function": {"name": n, "arguments": a}} for n, a in calls]
        text = self.chat.render([ASKS, says("assistant", "", tool_calls=made)], [], (), {})
        text = text.partition("assistant\n")[2].removesuffix(f"{chat_templates.END}\n")
        return text.removesuffix("<|tool_response>")

    def allowed(self, matcher, tokens):
        mask = np.frombuffer(matcher.token_bitmask(tokens), np.uint8)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()

    def accepts(self, grammar, text):
        matcher, tokens = self.grammars.start(grammar), [*self.tokenizer.encode(text), END]
        return all(token in self.allowed(matcher, tokens[:at]) for at, token in enumerate(tokens))

    def babble(self, grammar, rng):
        """Any answer that a grammar allows, rich in text that could mislead the parser."""
        markup = OutputFormat(tool_call_syntax=self.chat.native_syntax).markup
        phrases = [*HAZARDS, *filter(None, markup * 2), "}", "]", '"', "b/", "a@b", 'b"']
        phrases = [*map(self.tokenizer.encode, phrases), [END]]
        matcher, tokens, wanted = self.grammars.start(grammar), [], []
        while tokens[-1:] != [END] and len(tokens) < 500:
            allowed = self.allowed(matcher, tokens)
            if not wanted or wanted[0] not in allowed:
                fitting = [phrase for phrase in phrases if phrase[0] in allowed]
                wanted = rng.choice([*fitting, *([rng.choice(allowed)] for _ in range(3))])
            tokens, wanted = [*tokens, wanted[0]], wanted[1:]
        return tokens

    def read(self, form, tokens):
        output = OutputProcessor(self.tokenizer, 9999, {END}, (), False, output_format=form)
        for token in tokens:
            output.add(SampledToken(id=token))
        return [json.loads(call.arguments) for call in output.take_delta(api.Choice()).tool_calls]


# In a spelled syntax, no tag is a token.
SPELLED = [
    pytest.param(f"spelled {name}", marks=pytest.mark.slow) for name in chat_templates.CALLING
]


@pytest.fixture(scope="module", params=[*chat_templates.CALLING, *SPELLED])
def model(request, tmp_path_factory):
    name = request.param.removeprefix("spelled ")
    words = chat_templates.words(None) if name == request.param else tiny.tokenizer(None)
    return Model(tmp_path_factory.mktemp("calls"), chat_templates.CALLING[name], words)


def schema_of(value):
    if isinstance(value, dict):
        return closed(list(value)[::2]) | {"properties": {k: schema_of(value[k]) for k in value}}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [*map(schema_of, value), {"type": "null"}]}}
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number"}
    return {"type": kinds.get(type(value), "null")}


KEYS = st.sampled_from(["a", "ab", "B", "type", "two words", "ключ", "x-1.y"])
STRINGS = st.lists(st.sampled_from(HAZARDS), max_size=4).map("".join)
NUMBERS = st.integers(-999, 999) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    STRINGS | NUMBERS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
ARGUMENTS = st.dictionaries(KEYS, VALUES, max_size=4)


@settings(max_examples=15)
@given(st.dictionaries(st.sampled_from(["get", "get_all"]), ARGUMENTS, min_size=1), st.data())
def test_what_the_template_writes_comes_back_however_it_is_split(model, calls, data):
    grammar, form = model.prepare({name: schema_of(value) for name, value in calls.items()})
    text = model.written(calls.items())
    assert model.accepts(grammar, text)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    for pieces in (text, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
        parser, found = OutputParser(form), {}
        for section, part in (each for piece in pieces for each in parser.add(piece)):
            if section is OutputSection.NAME:
                found[name := part] = ""
            else:
                assert section is OutputSection.ARGUMENTS
                found[name] += part
        canonical = {name: json.loads(arguments) for name, arguments in found.items()}
        assert json.dumps(canonical, sort_keys=True) == json.dumps(calls, sort_keys=True)


FORMATS = ["date-time", "time", "email", "hostname", "uri", "ipv6", "duration"]
AWKWARD = [
    closed(a={"type": ["string", "integer", "null"], "maximum": 5, "minLength": 2}),
    closed(a={"anyOf": [WORD, {"type": "boolean"}, {"type": "array", "items": SMALL}]}),
    closed(a={"enum": ["7", "true", "a\nb", ""]}, b={"enum": [True, 1.5, [1], {"k": "v"}]}),
    closed(a=TEXT | {"pattern": "b/"}, b=TEXT | {"pattern": "^a|b$"}, c=TEXT | {"minLength": 9}),
    closed(a={}, b=True),
    closed([], a=SMALL, b=False, c={"type": "integer", "minimum": 2, "maximum": 1}),
    closed(**{"a:b": WORD, "c>d": SMALL}),
    closed(**{name: TEXT | {"format": name} for name in FORMATS[:5]}),
    closed(**{name: TEXT | {"format": name} for name in FORMATS[5:]}),
    closed(a={"allOf": [{"$ref": "#/definitions/w"}, {"minLength": 3}]})
    | {"definitions": {"w": WORD}},
    closed(a={"type": "array", "prefixItems": [WORD, SMALL], "items": TEXT, "minItems": 3}),
    closed([], a=WORD, b=SMALL) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    closed([], a=WORD, b=SMALL) | {"minProperties": 1},
    {"anyOf": [closed(k={"const": 1}, v=SMALL), closed(k={"const": 2}, v=WORD)]},
    {"properties": {"a": SMALL}, "required": ["b"], "additionalProperties": WORD},
    {"patternProperties": {"^x$": SMALL}, "additionalProperties": False},
    closed(),
]


@pytest.mark.parametrize(
    ("strict", "count"),
    [(False, 1), *(pytest.param(strict, 12, marks=pytest.mark.slow) for strict in (False, True))],
)
def test_whatever_the_grammar_allows_fits_the_schema(model, strict, count):
    rng, checker = (
        random.Random(count + strict),
        jsonschema.FormatChecker(["uuid", "ipv4", "email"]),
    )
    for schema in [*(each for each in SCHEMAS[:19] if "allOf" not in each), *AWKWARD]:
        grammar, form = model.prepare({"f": schema}, strict, single=True)
        answers = (model.babble(grammar, rng) for _ in range(40 * count))
        for _ in range(count):
            tokens = next(tokens for tokens in answers if tokens[-1] == END)
            [arguments] = model.read(form, tokens)
            jsonschema.validate(arguments, schema, format_checker=checker)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [TEXT, {"type": "null"}]}, ["x", "Nonesuch", "7", "", None], []),
        ({"anyOf": [TEXT, SMALL]}, [7, "7 up", "007", "1.5"], [901]),
        ({}, ["x", 7.5, True, None, [1, "a"], {"k": {}}], []),
        (TEXT | {"minLength": 2, "maxLength": 5000}, ["é\n", "x" * 99], ["é"]),
        (TEXT | {"pattern": r"^\d+/[^$]$"}, ["12/a"], ["12/", "a12/a"]),
        (TEXT | {"format": "date"}, ["2024-02-29", "2024-12-31"], ["2024-04-31", "2024-13-01"]),
        (TEXT | {"format": "date-time"}, ["2024-01-02T03:04:05.6+01:00"], ["2024-01-02"]),
        (TEXT | {"format": "uri"}, ["https://a.b:1/c?d=%20#e", "file:///a", "urn:a:b"], ["a b"]),
        (TEXT | {"format": "uri", "minLength": 1, "maxLength": 2083}, ["http://a.b/c"], [""]),
        ({"type": ["string", "null"], "maxLength": 900}, [None, "null?", "a\n</b>"], []),
        (TEXT | {"pattern": "^[a-z ]+$", "maxLength": 900}, ["a b"], ["A"]),
        (TEXT | {"format": "email"}, ["a.b+c@d-e.fg"], ["a@", "a..b@c"]),
        ({"type": "array", "items": TEXT, "maxItems": 2}, [[], ["a", "b"]], [["a"] * 3, [1]]),
    ],
)
def test_common_schemas_keep_the_models_own_syntax(model, schema, good, bad):
    grammar, form = model.prepare({"f": closed(v=schema)}, strict=True)
    for value in good:
        assert model.accepts(grammar, text := model.written([("f", {"v": value})])), value
        assert model.read(form, model.tokenizer.encode(text)) == [{"v": value}]
    for arguments in ({}, *({"v": value} for value in bad)):
        assert not model.accepts(grammar, model.written([("f", arguments)])), arguments


def test_a_string_streams_before_it_ends(model):
    _, form = model.prepare({"f": closed(v=TEXT)})
    start = model.written([("f", {"v": 'so "far|'})]).partition("r|")[0]
    _, *pieces = OutputParser(form).add(start)
    arguments = "".join(text for _, text in pieces)
    assert json.loads(arguments + '"}') == {"v": 'so "fa'}


@pytest.mark.parametrize(
    "value",
    [{"type": "array", "uniqueItems": True}, TEXT | {"not": {"const": "a"}}, {"pattern": "(a"}],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(model, value):
    grammar, _ = model.prepare({"f": closed(v=value)})
    assert model.accepts(
        grammar, model.written([("f", {"v": [] if "uniqueItems" in value else "b"})])
    )
    with pytest.raises(RequestError, match="the parameters of f cannot be enforced"):
        model.prepare({"f": closed(v=value)}, strict=True)


@pytest.mark.parametrize(
    "value", [{"$ref": "#/nowhere"}, {"type": "text"}, {"minLength": "a"}, {"anyOf": 3}, 7]
)
def test_a_malformed_schema_is_the_clients_error(model, value):
    with pytest.raises(RequestError, match="the parameters of f"):
        model.prepare({"f": closed(v=value)})


def test_the_most_keys_come_in_any_order_and_more_come_as_json(model):
    def wide(count):
        keys = [f"k{n}" for n in range(count)]
        grammar, form = model.prepare({"f": closed(**dict.fromkeys(keys, SMALL))}, single=True)
        return grammar, form, dict.fromkeys(reversed(keys), 1)

    grammar, _, arguments = wide(64)
    assert model.accepts(grammar, model.written([("f", arguments)]))
    grammar, form, arguments = wide(65)
    syntax = form.tool_call_syntax
    written = json.dumps(dict(reversed(arguments.items())))
    assert model.accepts(
        grammar, text := f"{syntax.opening}f{syntax.middle}{written}{syntax.closing}"
    )
    assert model.read(form, model.tokenizer.encode(text)) == [arguments]


def test_references_cannot_blow_a_grammar_up(model):
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    for last in (TEXT, {"$ref": "#/$defs/d0"}):
        schema = closed(v={"$ref": "#/$defs/d0"}) | {"$defs": doubling | {"d60": last}}
        syntax = model.chat.native_syntax.arguments
        [line] = argument_grammar("f", schema, False, syntax, model.tokenizer).lines[-1:]
        assert "%json" in line and len(line) < 2 * len(json.dumps(schema))
