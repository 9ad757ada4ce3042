"""The real weights and tokenizers of SigLIP and SigLIP 2."""

import functools

import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw

from support.cluster import local_cluster
from support.dual_encoders import SIGLIP, DualReference
from support.guides import run_guide
from support.processes import ROOT
from triptych import Client
from triptych.runners.loading.checkpoint import Checkpoint

pytestmark = pytest.mark.slow

SIGLIP2 = "google/siglip2-base-patch16-224"
ROCKET = ROOT / "services/bench/rocket.jpg"
# The ids are from transformers' SiglipTokenizer, which needs SentencePiece, without its padding.
TEXTS = {
    "A rocket on its launch pad, at NIGHT!": [262, 266, 10379, 277, 375, 2543, 6690, 289, 766, 1],
    "  b/w <photo>\tof a dog's\n bone": [262, 402, 510, 1304, 267, 262, 266, 3014, 4285, 1],
    "Les œufs 🚀": [14477, 262, 200, 150, 432, 411, 264, 262, 243, 162, 157, 131, 1],
    "?!": [1],
    "so many words " * 40: [326, 392, 1164] * 21 + [1],
}


def drawing(shape, colour):
    picture = Image.new("RGB", (300, 200), "white")
    getattr(ImageDraw.Draw(picture), shape)((80, 30, 220, 170), fill=colour)
    return picture


@pytest.fixture(scope="module")
def pictures():
    # Only its pixels, since the server applies a file's colour profile and transformers does not.
    rocket = Image.fromarray(np.array(Image.open(ROCKET)))
    strip = rocket.crop((rocket.width // 3, 0, rocket.width * 2 // 3, rocket.height))
    return [rocket, strip, drawing("ellipse", "red"), drawing("rectangle", "blue")]


@pytest.fixture(scope="module")
def expected(pictures):
    """Gives transformers' vectors of the pictures and of the texts, for a model."""

    @functools.cache
    def compute(name):
        ids = [own + [1] * (64 - len(own)) for own in TEXTS.values()]
        if name == SIGLIP2:  # Its makers ask for lower case and this padding.
            options = {"padding": "max_length", "truncation": True, "max_length": 64}
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            ids = tokenizer([text.lower() for text in TEXTS], **options).input_ids
        reference = DualReference(Checkpoint.open(name).folder)
        return reference.of_pictures(pictures), reference.of_ids(ids)

    return compute


@pytest.mark.parametrize("name", [SIGLIP, SIGLIP2])
@pytest.mark.parametrize(
    ("precision", "least"), [("float32", 0.9999), ("int16", 0.9999), ("int8", 0.99)]
)
def test_vectors_are_transformers(pictures, expected, name, precision, least):
    with local_cluster(name, precision=precision) as cluster, Client(cluster.address) as client:
        vectors = client.embed(pictures), client.embed(TEXTS, truncate=True)
    for kind, ours, theirs in zip(("pictures", "texts"), vectors, expected(name), strict=True):
        cosine = (ours.astype(np.float64) * theirs).sum(1).min()
        print(f"{name} in {precision}: the lowest cosine of {kind} is {cosine:.6f}.")
        assert cosine > least


def test_the_guide_finds_a_picture_by_its_description(pictures, tmp_path):
    (folder := tmp_path / "photos/2015").mkdir(parents=True)
    pictures[0].save(folder / "IMG_2.jpg")
    pictures[2].save(folder.parent / "IMG_1.png")
    pictures[3].save(folder.parent / "IMG_3.pdf")
    printed = run_guide("docs/guides/search.md", tmp_path)
    found = [line.split()[1] for line in printed.splitlines() if " page " in line]
    assert found[0] == "2015/IMG_2.jpg" and len(found) == 3
