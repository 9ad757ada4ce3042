import contextlib
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import oversized
from support.cluster import local_cluster, question, tokens_of
from support.tiny import picture, to_bytes
from triptych.protos.v1.inference_pb2 import GenerateRequest
from triptych.services.config.settings import Limits
from triptych.services.gateway.media import decoder
from triptych.services.gateway.request.complexity import check_json, check_protobuf
from triptych.services.gateway.request.errors import RequestError


def test_input_past_each_limit_is_refused_before_anything_is_decoded(cluster, monkeypatch):
    monkeypatch.setattr(decoder, "read_image", None)
    for name, send, make, cause in oversized.cases():
        assert cause in send(cluster, make()), name


def test_real_sizes_pass(cluster):
    photograph = to_bytes(Image.radial_gradient("L").resize((8660, 5774)).convert("RGB"), "JPEG")
    bitmap = to_bytes(picture(0, 2000, 1800), "BMP")
    for file in (photograph, bitmap):
        body = oversized.body([oversized.image_part(file)], max_tokens=2)
        assert httpx.post(f"{cluster.url}/v1/chat/completions", content=body, timeout=60).is_success


def test_units_that_were_dropped_for_room_are_made_again(vision_model, cluster):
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


@given(st.binary(max_size=60))
def test_any_bytes_pass_or_are_refused(data):
    with contextlib.suppress(RequestError):
        assert check_json(data, Limits(values=5)) <= 10
    with contextlib.suppress(RequestError):
        assert check_protobuf(data, Limits(values=5), GenerateRequest.DESCRIPTOR) is None


def test_a_message_that_is_no_request_is_a_client_error(cluster):
    assert "not a GenerateRequest" in oversized.over_grpc(cluster, b"\xff\xff")
    assert "must not be empty" in oversized.over_grpc(cluster, b"")
