"""How a config key is declared. Inheritance, restarts and reloads follow from its declaration."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, reduce
from operator import getitem
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Strict

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Lax = Strict(False)  # Lets a string be an enum's value, and a list a tuple.


class Scope(Enum):
    """What a key's value applies to."""

    CLUSTER = auto()  # The whole cluster, whose models cannot differ in it.
    INHERITED = auto()  # One model. The value at the file's top level is every model's default.
    MODEL = auto()  # One model. No other model inherits it.
    POOL = auto()


@dataclass(frozen=True)
class Key:
    """A key's declaration, which goes in its `Annotated` type.

    A new value replaces the replicas of the roles in `read_by`. With `reloads`, gateways stay
    and reopen the model with it instead. A key that only the supervisor reads lists no role.
    """

    scope: Scope
    read_by: Collection[str]
    reloads: bool = False


class Section(BaseModel):
    """A mapping in the config file."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    def fields_of(self, base: type["Section"]) -> dict[str, Any]:
        """Returns the values of the keys that a base class defines."""
        return {name: getattr(self, name) for name in base.model_fields}

    def values_where(self, is_wanted: Callable[[Key], bool]) -> dict[str, Any]:
        """Returns the JSON values of the keys that have such a declaration, by dotted path."""
        values = self.model_dump(mode="json")
        paths = [path for path, key in declarations(type(self)).items() if is_wanted(key)]
        return {".".join(path): reduce(getitem, path, values) for path in paths}


@cache
def declarations(section: type[Section]) -> dict[tuple[str, ...], Key]:
    """Returns the declaration of each key, by its path. Raises TypeError if a key has none.

    A nested section is declared either as a whole, or key by key.
    """
    found: dict[tuple[str, ...], Key] = {}
    for name, field in section.model_fields.items():
        declared = [item for item in field.metadata if isinstance(item, Key)]
        if declared:
            found[(name,)] = declared[0]
        elif isinstance(field.default, Section):
            nested = declarations(type(field.default))
            found |= {(name, *path): key for path, key in nested.items()}
        else:
            raise TypeError(f"{section.__name__}.{name} needs a Key in its Annotated type")
    return found
