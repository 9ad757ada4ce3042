"""The names that `triptych` exports, with their signatures."""

import dataclasses
import inspect

import triptych

from .facts import assert_kept, pinned

PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def callables():
    for name in triptych.__all__:
        yield name, (value := getattr(triptych, name))
        if name.endswith("Client"):
            for member, method in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_") or member in PROTOCOLS:
                    yield f"{name}.{member}", method


def parameters(name, value):
    """Each (fact, parameter). A parameter is spelt by its place, by its keyword, or both ways."""
    if name.endswith((*PROTOCOLS, "Error", "Handle")):  # Programs do not call these themselves.
        return
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    given = [p for p in signature.parameters.values() if p.name != "self"]
    for place, p in enumerate(given, 1):
        if p.kind is p.VAR_POSITIONAL:
            yield f"{name}(<{place}>...)", p
        if p.kind is p.POSITIONAL_OR_KEYWORD:
            yield f"{name}(<{place}>)", p
        if p.kind is p.KEYWORD_ONLY or p.default is not p.empty:
            yield f"{name}({p.name}=)", p


def client_facts():
    for name, value in callables():
        yield name
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} extends {base.__name__}" for base in value.__mro__[1:-2])
        for fact, parameter in parameters(name, value):
            yield fact
            if parameter.default is not parameter.empty:
                yield f"{fact}, default {parameter.default!r}"
    yield from (f"Handle.{field.name}" for field in dataclasses.fields(triptych.Handle))


def test_every_name_parameter_and_default_is_kept():
    assert_kept("client.txt", client_facts())


def test_no_released_call_needs_anything_more():
    released = pinned("client.txt")
    needed = [
        fact
        for name, value in callables()
        for fact, parameter in parameters(name, value)
        if name in released and parameter.default is parameter.empty
        if parameter.kind is not parameter.VAR_POSITIONAL
    ]
    assert [fact for fact in needed if fact not in released] == []
