"""The released gRPC services and messages, in the Python stubs and on a running gateway."""

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

from .facts import assert_kept, pinned
from .processes import ADMIN_KEY, API_KEY, bearer

SERVICES = {
    "Inference": (inference_pb2, inference_pb2_grpc, API_KEY),
    "Admin": (admin_pb2, admin_pb2_grpc, ADMIN_KEY),
}


def short(descriptor):
    return descriptor.full_name.removeprefix("triptych.v1.")


def type_of(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return f"map<{', '.join(map(type_of, field.message_type.fields))}>"
    named = field.message_type or field.enum_type
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    label = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
    return label + (short(named) if named else scalar)


def enum_facts(enum):
    return (f"{short(enum)}.{value.name} = {value.number}" for value in enum.values)


def message_facts(message):
    yield f"message {short(message)}"
    for field in message.fields:
        oneof = field.containing_oneof
        within = f", in oneof {oneof.name}" if oneof and not oneof.name.startswith("_") else ""
        yield f"{short(field)} = {field.number}: {type_of(field)}{within}"
    for enum in message.enum_types:
        yield from enum_facts(enum)
    for inner in message.nested_types:
        if not inner.GetOptions().map_entry:
            yield from message_facts(inner)


def file_facts(file):
    proto = FileDescriptorProto.FromString(file.serialized_pb)
    yield f"package {proto.package}"
    yield f"imports {list(proto.dependency)}"
    for option, value in proto.options.ListFields():
        yield f"option {option.name} = {value}"
    for service in file.services_by_name.values():
        for method in service.methods:
            takes = "stream " * method.client_streaming + short(method.input_type)
            gives = "stream " * method.server_streaming + short(method.output_type)
            yield f"rpc {short(method)}({takes}) returns ({gives})"
    for message in file.message_types_by_name.values():
        yield from message_facts(message)
    for enum in file.enum_types_by_name.values():
        yield from enum_facts(enum)


@pytest.mark.parametrize("service", SERVICES)
def test_every_method_field_and_enum_value_is_kept(service):
    assert_kept(f"proto-{service.lower()}.txt", file_facts(SERVICES[service][0].DESCRIPTOR))


@pytest.mark.parametrize("service", SERVICES)
def test_the_gateway_serves_every_method_under_its_key(apart, service):
    """An empty request may be refused, but not for want of the method or of the key."""
    messages, stubs, key = SERVICES[service]
    stub = getattr(stubs, f"{service}Stub")(apart.channel)

    def code(method, key):
        request = getattr(messages, method.input_type.name)()
        call = getattr(stub, method.name)
        try:
            sent = iter([request]) if method.client_streaming else request
            reply = call(sent, metadata=bearer(key), timeout=60)
            if method.server_streaming:
                list(reply)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    released = "\n".join(pinned(f"proto-{service.lower()}.txt"))
    methods = messages.DESCRIPTOR.services_by_name[service].methods
    for method in (m for m in methods if f"rpc {short(m)}(" in released):
        assert code(method, key) in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), method.name
        assert code(method, "wrong") == "UNAUTHENTICATED", method.name


def test_health_and_reflection_need_no_key(apart):
    listed = ProtoReflectionDescriptorDatabase(apart.channel).get_services()
    assert {"triptych.v1.Inference", "triptych.v1.Admin", "grpc.health.v1.Health"} <= set(listed)
    for service in ("", "triptych.v1.Inference"):
        request = health_pb2.HealthCheckRequest(service=service)
        updates = health_pb2_grpc.HealthStub(apart.channel).Watch(request, timeout=60)
        assert any(update.status == update.SERVING for update in updates)
        updates.cancel()
