"""Families name their loaders as text, so that a gateway can import them without torch."""

import inspect
from pkgutil import resolve_name

import pytest

from triptych.runners.models.bert.family import BertEmbedder, CrossEncoder
from triptych.runners.models.decoder_embedder.family import DecoderEmbedder
from triptych.runners.models.dual_encoder.family import FAMILIES as DUAL_ENCODERS
from triptych.runners.models.registry import FAMILIES
from triptych.runners.models.transformers_tier.family import TransformersModel

UNLISTED = [BertEmbedder, CrossEncoder, DecoderEmbedder, TransformersModel, *DUAL_ENCODERS.values()]


@pytest.mark.parametrize("family", [*dict.fromkeys(FAMILIES.values()), *UNLISTED])
def test_each_loader_exists_and_takes_its_arguments(family):
    names = [name for name in dir(family) if name.endswith("_loader") and getattr(family, name)]
    assert names
    for name in names:
        expected = (
            ["family", "index", "weights"] if name == "layer_loader" else ["family", "weights"]
        )
        assert list(inspect.signature(resolve_name(getattr(family, name))).parameters) == expected
