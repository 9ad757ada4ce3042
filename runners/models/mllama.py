"""Llama 3.2 Vision: some of the decoder's layers attend to the pictures, in place of the text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.media import Facts, Kind, Options, Plan, Tower, UnitData, Vision
from triptych.runners.models import processing
from triptych.runners.models.family import NESTED_NAMES, Generator
from triptych.runners.request import FOREVER

if TYPE_CHECKING:
    from triptych.runners.layers.decoder import Sublayer
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.weights import Weights

PLACEHOLDER = "<|image|>"


class Canvas(Vision):
    """A picture is one unit: a canvas of up to so many tiles, which attend to each other.

    A layout is the position of its token, the rows of its embedding that are not padding, and its
    height in tiles.
    """

    placeholders, options = (PLACEHOLDER,), ("max_pixels",)
    prefixes = ("model.vision_model.", "model.multi_modal_projector")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.processor = processing.image_options(checkpoint, processing.HALVES)
        self._tower: dict[str, Any] = checkpoint.config["vision_config"]
        self.tile: int = self._tower["image_size"]
        self.tiles: int = self._tower["max_num_tiles"]
        self.tile_rows: int = (self.tile // self._tower["patch_size"]) ** 2 + 1
        counts = range(1, self.tiles + 1)
        # As rows and columns. The model knows each by its place here, counted from 1.
        self.ratios = [(y, x) for y in counts for x in counts if y * x <= self.tiles]
        self.markers, self.usual_shape = {Kind.IMAGE: PLACEHOLDER}, (self.tile, self.tile, 3)
        self.version = f"mllama 1 {processing.normalisation(self.processor)}"

    def plan(self, facts: Facts, options: Options) -> Plan:
        tile, width, height = self.tile, facts.width, facts.height
        most = max(tile**2, 0 if options.low_detail else options.max_pixels or options.most_pixels)

        def fault(size: tuple[int, int]) -> tuple[bool, float, int]:
            """The least enlargement is best, and failing that the least reduction."""
            scale = min(size[0] / width, size[1] / height)
            return scale < 1, scale if scale >= 1 else -scale, math.prod(size)

        sizes = ((x * tile, y * tile) for y, x in self.ratios)
        size = min((size for size in sizes if math.prod(size) <= most), key=fault)
        wide, high = min(max(width, tile), size[0]), min(max(height, tile), size[1])
        if wide / width < high / height:
            high = min(math.floor(height * (wide / width)) or 1, high)
        else:
            wide = min(math.floor(width * (high / height)) or 1, wide)
        units, real = (
            [(0, 1, self.tiles * self.tile_rows)],
            math.prod(size) // tile**2 * self.tile_rows,
        )
        return Plan(
            facts.kind, size, PLACEHOLDER, units, (real, size[1] // tile), resized=(wide, high)
        )

    def place(
        self, plan: Plan, positions: Sequence[int]
    ) -> tuple[Sequence[tuple[int, int, int]], tuple[int, ...]]:
        """In transformers, even the tokens before the first picture attend to all of them."""
        return [(0, FOREVER, plan.units[0][2])], (positions[0], *plan.layout)

    def cut(self, pictures: Iterable[Image.Image], plan: Plan) -> Iterator[UnitData]:
        [picture], canvas = pictures, Image.new("RGB", plan.size)
        resample = Image.Resampling(self.processor.get("resample", Image.Resampling.BILINEAR))
        canvas.paste(picture.resize(plan.resized, resample))
        yield processing.unit_of(canvas)

    def patches(self, shape: tuple[int, ...]) -> int:
        known = shape in [(y * self.tile, x * self.tile, 3) for y, x in self.ratios]
        return self.tiles * self.tile_rows * known

    def load_tower(self, weights: Weights) -> Tower:
        from triptych.runners.towers.mllama import TiledTower

        return TiledTower(self._tower, self.processor, self.ratios, weights)


class Mllama(Generator):
    renames = NESTED_NAMES

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.vision = Canvas(checkpoint)

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.checkpoint.config["text_config"], "model.language_model")

    def load_layer(self, index: int, weights: Weights) -> list[Sublayer]:
        from triptych.runners.layers.mllama import cross_layer

        if index in self.decoder.raw["cross_attention_layers"]:
            return cross_layer(self.decoder, weights)
        return super().load_layer(index, weights)

    def model_state(self, weights: Weights) -> ModelState:
        from triptych.runners.layers.mllama import MllamaState

        crosses = len(self.decoder.raw["cross_attention_layers"])
        return MllamaState(self.decoder, weights, self.decoder.layers - crosses, crosses)
