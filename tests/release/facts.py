"""Facts as lines of text, and the check that the released ones still hold."""

import json
from pathlib import Path

DATA = Path(__file__).with_name("data")


def pinned(name):
    lines = (DATA / name).read_text().splitlines()
    facts = [line for line in lines if line and not line.startswith("#")]
    assert facts, f"{name} pins nothing"
    return facts


def assert_kept(name, facts):
    """Every line of the data file is among the facts. There may be more facts."""
    facts = set(facts)
    lost = [fact for fact in pinned(name) if fact not in facts]
    assert not lost, "\n".join([f"these lines of {name} no longer hold:", *lost])


def leaves(value, path=""):
    """Each (dotted path, value) in a document. A list, or an empty mapping, is one value."""
    if not (isinstance(value, dict) and value):
        yield path, value
        return
    for key, item in value.items():
        yield from leaves(item, f"{path}.{key}" if path else key)


def written(value):
    """As JSON, in which 30.0 and 30 are the same."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def settings(document):
    return [f"{path} = {written(value)}" for path, value in leaves(document)]


def accepted(name):
    """Each (subject, value) in a data file whose lines are `SUBJECT accepts [VALUES]`."""
    for line in pinned(name):
        subject, values = line.split(" accepts ")
        yield from ((subject, value) for value in json.loads(values))


def nested(path, value):
    """The document that sets only this dotted path."""
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def shape(value, path=""):
    """The path and JSON type of all that a JSON value holds."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from shape(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif value is not None:
        yield f"{path}: { {bool: 'boolean', str: 'string'}.get(type(value), 'number') }"
