"""How a config key is declared. Inheritance, restarts and reloads follow from its declaration."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, reduce
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, Strict

KeyPath = tuple[str, ...]  # Such as ("limits", "requests").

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

    def values_where(self, is_wanted: Callable[[Key], bool]) -> dict[KeyPath, object]:
        """Returns the values of the keys that have such a declaration."""
        paths = [path for path, key in declarations(type(self)).items() if is_wanted(key)]
        return {path: reduce(getattr, path, self) for path in paths}


@cache
def declarations(section: type[Section]) -> dict[KeyPath, Key]:
    """Returns the declaration of each of a section's keys. Raises TypeError if one has none.

    A nested section is declared either as a whole, or key by key.
    """
    found: dict[KeyPath, Key] = {}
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
