"""Lets `triptych serve` take a command line of `vllm serve`. vllm_flags.py has the flags."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperOption

from triptych.runners.interface.errors import SetupError
from triptych.services.cli.repeats import OneValueCommand
from triptych.services.cli.vllm_flags import ALIASES, FLAGS, Arity, VllmFlag
from triptych.services.cli.vllm_values import Keys, typed
from triptych.services.config.file import written_fields
from triptych.services.config.spelling import WrittenConfig

META_KEY = "triptych.vllm_flags"
OWN_LISTS = ("served-model-name", "api-key")  # vLLM gives these several values after one flag.


@dataclass
class Given:
    """One flag of a command line. A switch has True or False as its one value."""

    name: str
    values: list[Any]
    path: str = ""  # What follows the first dot in `--limit-mm-per-prompt.image`.


class ServeCommand(OneValueCommand):
    """Passes its own options on to Typer, and keeps vLLM's flags for `translate`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = CommandLine([p for p in self.get_params(ctx) if isinstance(p, TyperOption)])
        line.read(args)
        ctx.meta[META_KEY] = line.vllm_values()
        return super().parse_args(ctx, line.own_arguments())


class CommandLine:
    """Sorts a command line's words into models, our own options and vLLM's flags."""

    def __init__(self, options: list[TyperOption]) -> None:
        # Each spelling of ours gives the name under which the option is kept, and its arity.
        self._own: dict[str, tuple[str, Arity]] = {"--model": ("model", Arity.VALUE)}
        for option in options:
            name = option.opts[0].removeprefix("--")
            arity = Arity.SWITCH if option.is_flag else Arity.VALUE
            for spelling in option.opts:
                self._own[spelling] = (name, Arity.LIST if name in OWN_LISTS else arity)
            for spelling in option.secondary_opts:
                self._own[spelling] = (spelling.removeprefix("--"), arity)
        self._own["-h"] = self._own["--help"]
        self._models: list[str] = []
        self._given: list[Given] = []
        self._unknown: list[str] = []

    def read(self, args: list[str]) -> None:
        words = deque(args)
        while words:
            word = words.popleft()
            if word == "--":
                self._models += words
                words.clear()
            elif _is_flag(word):
                self._read_flag(word, words)
            else:
                self._models.append(word)
        self._read_config_file()
        self._find_models()

    def _read_flag(self, word: str, words: deque[str]) -> None:
        word = re.sub(r"^(-O|-tp|-dp)(?=\d)", r"\1=", word)
        spelling, has_value, value = word.partition("=")
        spelling, _, path = spelling.partition(".")
        spelling = spelling.replace("_", "-")
        name, arity = self._look_up(spelling)
        if not name or (path and (name not in FLAGS or arity is not Arity.VALUE)):
            self._unknown.append(word.partition("=")[0])
            return
        values: list[Any] = [value] if has_value else []
        if arity is Arity.SWITCH:
            if has_value:
                raise SetupError(f"{spelling} takes no value")
            values = [name not in FLAGS or not spelling.startswith("--no-")]
        elif not has_value:
            while words and not _is_flag(words[0]) and (arity is Arity.LIST or not values):
                values.append(words.popleft())
            if not values and words and name not in FLAGS and not words[0].startswith("--"):
                values.append(words.popleft())  # An API key may start with a hyphen.
        if values:
            self._given.append(Given(name, values, path))
        elif arity is not Arity.OPTIONAL_VALUE:
            raise SetupError(f"{spelling} needs a value")

    def _look_up(self, spelling: str) -> tuple[str, Arity]:
        """Returns a flag's name, or an empty one. As in vLLM, a unique prefix will do."""
        if spelling in self._own:
            return self._own[spelling]
        known = self._own | {f"--{name}": (name, flag.arity) for name, flag in FLAGS.items()}
        known |= {f"--no-{n}": (n, f.arity) for n, f in FLAGS.items() if f.arity is Arity.SWITCH}
        known |= {alias: known[f"--{name}"] for alias, name in ALIASES.items()}
        if spelling in known:
            return known[spelling]
        longer = {found for each, found in known.items() if each.startswith(spelling)}
        if len(longer) == 1 and spelling.startswith("--") and not "--no-".startswith(spelling):
            return longer.pop()
        return "", Arity.SWITCH

    def _read_config_file(self) -> None:
        """vLLM's --config names a YAML file of flags, which the command line overrides."""
        configs = [given for given in self._given if given.name == "config"]
        fields = written_fields(Path(configs[0].values[0])) if len(configs) == 1 else {}
        others = fields.keys() - WrittenConfig.model_fields.keys()
        if "version" in fields or not any(self._is_vllms(key) for key in others):
            return
        overriding = [given for given in self._given if given.name != "config"]
        self._given = []
        for key, value in fields.items():
            if value != [] and (key != "model" or not self._models):
                word, *words = _as_words(key, value)
                self._read_flag(word, deque(words))
        overridden = {given.name for given in overriding if not given.path}
        self._given = [given for given in self._given if given.name not in overridden] + overriding

    def _is_vllms(self, key: object) -> bool:
        spelling = f"--{key}".replace("_", "-")
        return spelling in self._own or spelling.removeprefix("--") in FLAGS

    def _find_models(self) -> None:
        named = [given.values[0] for given in self._given if given.name == "model"]
        if named and len({*named, *self._models}) > 1:
            raise SetupError("--model is given beside another model; name them all without it")
        self._models = named[:1] or self._models
        has_model = bool(self._models) or any(given.name == "config" for given in self._given)
        for given in self._given:
            if given.name in OWN_LISTS and not has_model:  # As in `--api-key KEY MODEL`.
                self._models += given.values[1:]
                del given.values[1:]
            # A model's name is public, and so must never become a key by its place in the line.
            if given.name == "api-key" and any(map(_may_be_model, given.values[1:])):
                raise SetupError("name the models first, and repeat --api-key for each key")

    def own_arguments(self) -> list[str]:
        """Typer refuses the unknown flags, and suggests its own."""
        arguments = list(self._unknown)
        for given in self._given:
            if given.name not in FLAGS and given.name != "model":
                for value in given.values:
                    arguments.append(f"--{given.name}" + ("" if value is True else f"={value}"))
        return [*arguments, "--", *self._models]

    def vllm_values(self) -> dict[str, Any]:
        """Returns each flag's value: a bool, a word, or a list of words."""
        found: dict[str, Any] = {}
        for given in self._given:
            if given.name not in FLAGS:
                continue
            if given.path:
                found[given.name] = _with_member(found.get(given.name, "{}"), given)
                continue
            value = given.values if FLAGS[given.name].arity is Arity.LIST else given.values[0]
            if found.setdefault(given.name, value) != value:
                raise SetupError(f"--{given.name} is given twice, and takes one value")
        return found


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--|-[A-Za-z]", word))


def _may_be_model(word: str) -> bool:
    return "/" in word or (len(word) < 64 and Path(word).is_dir())


def _as_words(key: object, value: object) -> list[str]:
    """Writes an entry of vLLM's config file as a flag and its values."""
    if isinstance(value, bool):
        return [f"--{key}" if value else f"--no-{key}"]
    if isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    return [f"--{key}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]


def _with_member(text: str, given: Given) -> str:
    """Adds a dotted flag's value to a JSON object. A path that ends in + extends a list."""
    whole = typed(text)
    *parents, last = given.path.removesuffix("+").split(".")
    try:
        holder = whole
        for parent in parents:
            holder = holder.setdefault(parent, {})
        if given.path.endswith("+"):
            holder.setdefault(last, []).extend(given.values[0].split(","))
        else:
            holder[last] = typed(given.values[0])
    except (AttributeError, TypeError):
        raise SetupError(f"--{given.name}.{given.path} does not fit its earlier value") from None
    return json.dumps(whole)


@dataclass
class Translation:
    keys: Keys = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # The flags that have no effect.


def given_flags(context: typer.Context) -> Mapping[str, Any]:
    flags: Mapping[str, Any] = context.meta.get(META_KEY, {})
    return flags


def translate(flags: Mapping[str, Any], on_vllm: bool) -> Translation:
    """Raises SetupError, with a line for each flag that cannot be honoured."""
    translation = Translation()
    refusals = []
    for name, value in flags.items():
        spelling = f"--no-{name}" if value is False else f"--{name}"
        flag = FLAGS[name]
        try:
            if flag.to_keys or (flag.is_engine_arg and on_vllm):
                for key, setting in _keys(flag, value):
                    if translation.keys.setdefault(key, setting) != setting:
                        raise ValueError(f"another flag gives {key} another value")
            elif flag.variable:
                translation.environment[flag.variable] = value
            elif flag.advice and not _asks_for_nothing(flag, value):
                raise ValueError(flag.advice)
            else:
                translation.unused.append(spelling)
        except ValueError as error:
            refusals.append(f"{spelling}: {error}")
    if refusals:
        raise SetupError("\nerror: ".join(refusals))
    return translation


def _keys(flag: VllmFlag, value: Any) -> Iterator[tuple[str, Any]]:
    if flag.to_keys:
        yield from flag.to_keys(value).items()
    else:
        yield f"engine_args.{flag.name.replace('-', '_')}", typed(value)


def _asks_for_nothing(flag: VllmFlag, value: Any) -> bool:
    words = value if isinstance(value, list) else [value]
    return all(word in flag.no_op_values for word in words)
