"""Derives a JSON body's fields from a protobuf message, so that the two need no second list."""

from collections.abc import Callable, Collection
from types import GenericAlias
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from pydantic import create_model

from triptych.services.gateway.api.http.bodies import Body, Int32, Int64, StrictModel, UInt32

_SCALARS: dict[int, Any] = {
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_INT32: Int32,
    FieldDescriptor.TYPE_INT64: Int64,
    FieldDescriptor.TYPE_STRING: str,
    FieldDescriptor.TYPE_UINT32: UInt32,
}


def with_fields_of(message: Any, but: Collection[str]) -> Callable[[type[Body]], type[Body]]:
    """A class decorator that adds the fields of a message's descriptor that the body lacks."""

    def decorate(body: type[Body]) -> type[Body]:
        fields = _fields(message, but={*but, *body.model_fields})
        return create_model(body.__name__, __base__=body, __doc__=body.__doc__, **fields)

    return decorate


def _fields(message: Any, but: Collection[str] = ()) -> dict[str, Any]:
    return {field.name: _definition(field) for field in message.fields if field.name not in but}


def _definition(field: Any) -> tuple[Any, Any]:
    """Returns a field's type, and the default that leaves it unset."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        return GenericAlias(dict, tuple(map(_element_type, field.message_type.fields))), {}
    if field.default_value == []:  # It is repeated.
        return GenericAlias(list, _element_type(field)), []
    return _element_type(field) | None, None


def _element_type(field: Any) -> Any:
    message = field.message_type
    if message:
        return create_model(message.name, __base__=StrictModel, **_fields(message))
    return _SCALARS[field.type]
