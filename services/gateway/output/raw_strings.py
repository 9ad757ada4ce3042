"""Regular expressions for a schema's strings, where those stand without JSON's quotes and escapes.

llguidance applies a schema's lengths, patterns and formats only to strings in JSON.
"""

import re
from collections.abc import Collection

from triptych.services.gateway.output.lark import quoted, regex
from triptych.services.gateway.output.schema_options import OnlyJsonError
from triptych.services.gateway.output.schemas import Json

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([Zz]|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[A-Za-z0-9_!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_CHARACTER = r"([A-Za-z0-9_.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "hostname": _HOST,
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "uri": (
        rf"[A-Za-z][A-Za-z0-9+.-]*:(//({_HOST})?(:\d+)?([/?]{_URI_CHARACTER}*)?"
        rf"|/?[A-Za-z0-9_+]{_URI_CHARACTER}*)(#{_URI_CHARACTER}*)?"
    ),
}
# How values of the other types are written. Templates write some as Python does, and so may models.
SCALARS = {
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
BRACKETS = {"object": "{", "array": "["}
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|.", re.DOTALL)


def string_expression(schema: Json) -> str:
    """A Lark expression for the strings that a schema allows. Raises OnlyJsonError."""
    least = int(schema.get("minLength", 0))
    most = schema.get("maxLength")
    terms = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
    if "enum" in schema:
        terms.append(f"({' | '.join(map(quoted, schema['enum']))})")
    if "pattern" in schema:
        terms.append(regex(_whole_match(schema["pattern"])))
    if "format" in schema:
        if schema["format"] not in FORMATS:
            raise OnlyJsonError
        terms.append(regex(FORMATS[schema["format"]]))
    return " & ".join(terms)


def other_values(types: Collection[str], end: str) -> str:
    """A pattern for the start of a value of these types that is no string. `end` follows values.

    The grammar keeps a raw string from starting so, and the parser tells the two apart by it.
    """
    starts = [f"({SCALARS[name]}){re.escape(end[0])}" for name in SCALARS if name in types]
    return "|".join(starts + [re.escape(BRACKETS[name]) for name in BRACKETS if name in types])


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored. Lark's matches a whole text."""
    tokens = _PATTERN_TOKEN.findall(pattern)
    depth = 0
    starts = tokens[:1] == ["^"]
    ends = tokens[-1:] == ["$"]
    tokens = tokens[starts : len(tokens) - ends]
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if token in ("^", "$") or depth < 0 or (token == "|" and not depth and (starts or ends)):
            raise OnlyJsonError
    before = "" if starts else "(?s:.*)"
    after = "" if ends else "(?s:.*)"
    return f"{before}({''.join(tokens)}){after}"
