import contextlib
import json
from unittest import mock

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from support import oversized
from support.cluster import local_cluster, question, tokens_of
from support.tiny import picture, to_bytes
from triptych.protos.v1.inference_pb2 import GenerateRequest
from triptych.services.config.settings import Limits
from triptych.services.encoder.decoder import FileDecoder
from triptych.services.gateway.request import complexity
from triptych.services.gateway.request.complexity import check_json, check_protobuf
from triptych.services.gateway.request.errors import RequestError


def test_input_past_each_limit_is_refused_before_anything_is_decoded(cluster, monkeypatch):
    monkeypatch.setattr(FileDecoder, "pages", None)
    for name, send, make, cause in oversized.cases():
        assert cause in send(cluster, make()), name


def test_real_sizes_pass(cluster):
    photograph = to_bytes(Image.radial_gradient("L").resize((8660, 5774)).convert("RGB"), "JPEG")
    bitmap = to_bytes(picture(0, 2000, 1800), "BMP")
    for file in (photograph, bitmap):
        body = oversized.body([oversized.image_part(file)], max_tokens=2)
        assert httpx.post(f"{cluster.url}/v1/chat/completions", content=body, timeout=60).is_success


def test_units_that_were_dropped_to_save_memory_are_made_again(vision_model, cluster):
    request = question(*map(picture, range(80, 86)))
    with local_cluster(vision_model, limits={"buffered_mb": 0.1}) as tight:
        assert tokens_of(tight.generate(request)) == tokens_of(cluster.generate(request))


def depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(value, list | dict) else 0


TEXT = st.text('"\\[{,a')


@given(
    st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)),
    st.integers(1, 4),
)
def test_nesting_is_counted_outside_strings_only(value, most):
    too_deep = pytest.raises(RequestError, match="nests") if depth(value) > most else None
    with too_deep or contextlib.nullcontext():
        check_json(json.dumps(value).encode(), Limits(json_depth=most))


def count_values(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(count_values, children)) if isinstance(value, list | dict) else 1


AWKWARD_TEXT = st.text('"\\[]{},: \né')
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | AWKWARD_TEXT


@settings(max_examples=500)
@given(
    st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(AWKWARD_TEXT, inner)),
    st.sampled_from([None, 0, 2, "\t"]),
    st.text(" \t\r\n", max_size=4),
    st.sampled_from([1, 2, 3, 7, 1 << 16]),
)
def test_values_are_counted_as_a_parser_finds_them(value, indent, gap, slice_bytes):
    text = json.dumps(value, indent=indent)
    text = text.replace("[]", f"[{gap}]").replace("{}", f"{{{gap}}}")
    count, body = count_values(json.loads(text, strict=False)), bytearray(text.encode())
    with mock.patch.object(complexity, "SLICE_BYTES", slice_bytes):
        assert check_json(body, Limits(values=count)) == count
        assert check_json(body, Limits(values=count + 3), 3) == count + 3
        with pytest.raises(RequestError, match=r"limits\.values"):
            check_json(body, Limits(values=count), 1)


def test_an_object_may_have_as_many_strings_as_the_limit_allows():
    members = {str(key): "text" for key in range(Limits().values - 1)}
    check_json(json.dumps(members).encode(), Limits())
    with pytest.raises(RequestError, match=r"limits\.values"):
        check_json(json.dumps(members | {"one": "more"}).encode(), Limits())


@pytest.mark.parametrize("token", [b'""', b"[]", b"]", b","])
def test_malformed_json_is_not_scanned_without_end(token):
    with pytest.raises(RequestError, match=r"limits\.values"):
        check_json(token * 1_000_000, Limits())


@given(st.binary(max_size=60))
def test_any_bytes_pass_or_are_refused(data):
    with contextlib.suppress(RequestError):
        assert check_json(data, Limits(values=5)) <= 10
    with contextlib.suppress(RequestError):
        assert check_protobuf(data, Limits(values=5), GenerateRequest.DESCRIPTOR) is None


def test_a_message_that_is_no_request_is_a_client_error(cluster):
    assert "not a GenerateRequest" in oversized.over_grpc(cluster, b"\xff\xff")
    assert "must not be empty" in oversized.over_grpc(cluster, b"")
