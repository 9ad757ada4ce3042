"""The dual encoders. Their vectors have unit length, like transformers' `image_embeds`."""

from abc import ABC, abstractmethod
from dataclasses import replace

from PIL.Image import Resampling

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import EncoderSpec
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models import processing
from triptych.runners.models.dual_encoder.processor import (
    NaFlexProcessor,
    PictureProcessor,
    SquareProcessor,
)
from triptych.runners.models.pooling.config import PoolingConfig, module_kinds
from triptych.runners.models.pooling.family import Embedder
from triptych.runners.models.pooling.units import TextUnitSpec

CLIP_IMAGES = processing.CLIP_DEFAULTS | {"size": 224, "crop_size": 224, "do_center_crop": True}
SIGLIP_IMAGES = processing.SIGLIP_DEFAULTS | {
    "resample": Resampling.BICUBIC,
    "size": {"width": 224, "height": 224},
}


class DualUnitSpec(EncoderSpec):
    """A unit is either one picture or some texts, and its shape tells which."""

    def __init__(self, pictures: PictureProcessor) -> None:
        self._pictures = pictures
        self._texts = TextUnitSpec("texts 2")
        self.version = f"{pictures.version} {self._texts.version}"
        self.typical_shape = pictures.typical_shape

    def patches(self, shape: tuple[int, ...]) -> int:
        return self._pictures.patches(shape) or self._texts.patches(shape)


class DualEncoder(Embedder, ABC):
    """Embeds a picture or a text, each with a tower of its own."""

    processor: PictureProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = self.read_processor()

    @abstractmethod
    def read_processor(self) -> PictureProcessor: ...

    def read_architecture(self) -> int:
        for name in self.checkpoint.config.get("architectures") or ():
            if "For" in name:
                raise SetupError(f"a {name} is not supported; a dual encoder needs both towers")
        return int(self.text_config["max_position_embeddings"])

    def read_pooling(self) -> PoolingConfig:
        kinds = module_kinds(self.checkpoint)
        if kinds[1:] not in ([], ["Normalize"]):
            cause = f"its modules.json has {', '.join(kinds)}"
            raise SetupError(f"a dual encoder with further modules is not supported; {cause}")
        return PoolingConfig("lasttoken", normalizes=True, includes_prompt=True)

    @property
    def encoder_spec(self) -> EncoderSpec:
        return DualUnitSpec(self.processor)


class Clip(DualEncoder):
    encoder_loader = "triptych.runners.models.dual_encoder.clip:load_towers"

    def read_width(self) -> int:
        return int(self.config["projection_dim"])

    def read_processor(self) -> PictureProcessor:
        return SquareProcessor(self, CLIP_IMAGES)


class Siglip(DualEncoder):
    """SigLIP, and SigLIP 2 at a fixed resolution, which differs only in its tokenizer."""

    encoder_loader = "triptych.runners.models.dual_encoder.siglip:load_towers"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if not self.config["vision_config"].get("vision_use_head", True):
            raise SetupError("a SigLIP with vision_use_head off has no vector for a picture")
        tokenizer = checkpoint.read_json("tokenizer_config.json")
        self.texts = replace(
            self.texts,
            lowercases=tokenizer.get("do_lower_case", True),
            drops_punctuation=checkpoint.has_siglip_tokenizer(),
            is_padded=True,
        )

    def read_width(self) -> int:
        return int(self.config["vision_config"]["hidden_size"])

    def read_processor(self) -> PictureProcessor:
        return SquareProcessor(self, SIGLIP_IMAGES)


class NaFlexSiglip(Siglip):
    """SigLIP 2 for pictures of any shape."""

    encoder_loader = "triptych.runners.models.dual_encoder.siglip:load_naflex_towers"

    def read_processor(self) -> PictureProcessor:
        return NaFlexProcessor(self)


FAMILIES: dict[str, type[DualEncoder]] = {"clip": Clip, "siglip": Siglip, "siglip2": NaFlexSiglip}
