"""The default limits never undercut a model's own defaults."""

import json
import shutil

import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from support.cluster import local_cluster, question
from support.recordings import clip
from support.tiny import to_bytes
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.models.registry import open_model
from triptych.services.gateway.media.handles import Handle

QWEN_PIXELS, PHOTO = 12_845_056, (2600, 2000)


@pytest.fixture(scope="module")
def qwen(family_model, tmp_path_factory):
    """A Qwen3-VL with the published bound on pixels."""
    folder = tmp_path_factory.mktemp("qwen") / "model"
    shutil.copytree(family_model("qwen3_vl")[0], folder)
    options = json.loads((file := folder / "preprocessor_config.json").read_text())
    options["size"]["longest_edge"] = QWEN_PIXELS
    file.write_text(json.dumps(options))
    with local_cluster(folder) as cluster:
        yield folder, cluster


def refusal(cluster, request):
    """The tiny model's context holds no such picture, and its refusal counts the tokens."""
    return cluster.generate.future(request).exception().details()


def test_a_photograph_has_the_size_that_qwen_gives_it(qwen):
    height, width = smart_resize(*PHOTO[::-1], factor=8, max_pixels=QWEN_PIXELS)
    request = question(to_bytes(Image.new("RGB", PHOTO)))
    assert f"the {width * height // 64} tokens" in refusal(qwen[1], request)


def test_a_handle_keeps_the_limit_that_it_was_made_under(qwen):
    facts, options = MediaMetadata(Modality.IMAGE, *PHOTO), ProcessingOptions(most_pixels=4_194_304)
    plan = open_model(str(qwen[0])).processor.plan(facts, options)
    handle = Handle(facts=facts, options=options, size=plan.size, digests=(bytes(32),))
    request = question("What?")
    request.messages[0].content.add(handle=handle.serialize())
    assert f"the {plan.tokens} tokens" in refusal(qwen[1], request)


def test_a_video_has_the_frames_that_qwen_takes(qwen):
    video = api.Video(data=clip([Image.new("RGB", (8, 8))] * 300, rate=2))
    reply = qwen[1].inference.Encode(api.EncodeRequest(content=[api.Part(video=video)]))
    assert reply.media[0].info.frames == 300
