"""Varied JSON Schemas whose documents are short, even from a model with random weights."""

WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": -5, "maximum": 900}


def closed(required=None, **properties):
    names = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


SCHEMAS = [
    closed(name=WORD, age=SMALL),
    closed(required=["b"], a=WORD, b={"type": "boolean"}, c=SMALL),
    closed(colour={"enum": ["red", "grün", "青", None, 3]}),
    closed(kind={"const": 'a "quoted" \\ {thing}'}, size=SMALL),
    closed(inner=closed(deeper=closed(deepest=WORD))),
    closed(tags={"type": "array", "items": WORD, "minItems": 1, "maxItems": 3}),
    closed(pair={"type": "array", "prefixItems": [SMALL, WORD], "items": False, "minItems": 2}),
    closed(either={"anyOf": [SMALL, WORD, {"type": "null"}]}),
    closed(maybe={"type": ["boolean", "null"]}),
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    closed(day={"type": "string", "format": "date"}),
    closed(id={"type": "string", "format": "uuid"}),
    closed(host={"type": "string", "format": "ipv4"}),
    closed(step={"type": "integer", "minimum": 0, "maximum": 500, "multipleOf": 25}),
    closed(share={"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 100}),
    closed(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"})
    | {"$defs": {"point": closed(x=SMALL, y=SMALL)}},
    closed(
        required=["leaf"],
        leaf={"type": "boolean"},
        next={"anyOf": [{"type": "null"}, {"$ref": "#"}]},
    ),
    {"allOf": [{"type": "string", "minLength": 3}, {"maxLength": 6}]},
    {
        "oneOf": [
            closed(type={"const": "cat"}, lives=SMALL),
            closed(type={"const": "dog"}, name=WORD),
        ]
    },
    {"type": "array", "items": closed(**{"ключ 🚀": SMALL}), "minItems": 2, "maxItems": 4},
]
