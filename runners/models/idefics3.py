"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, in front of a Llama decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from PIL.Image import Image, Resampling

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.models.family import Family, Tower, UnitData

if TYPE_CHECKING:
    from triptych.runners.kernels.interface import Kernels
    from triptych.runners.weights import Weights

TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
PROCESSOR_DEFAULTS = {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_resize": True,
    "do_image_splitting": True,
    "do_rescale": True,
    "do_normalize": True,
    "resample": Resampling.LANCZOS,
    "rescale_factor": 1 / 255,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
LONGEST_EDGE_LIMIT = 4096
FENCE = "<fake_token_around_image>"


class Idefics3(Family):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.vision = Tiles(checkpoint)

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.checkpoint.config.get("text_config", {}), "model.text_model")


class Tiles:
    """A layout is (rows, columns) of tiles, which the whole picture follows at one tile's size.

    Sizes and resampling repeat transformers' PIL back end step for step, so that pixels are equal.
    """

    placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        nested = checkpoint.read_json("processor_config.json").get("image_processor")
        saved = nested or checkpoint.read_json("preprocessor_config.json")
        if not saved:
            raise SetupError(f"{checkpoint.folder} has no preprocessor_config.json")
        options: dict[str, Any] = PROCESSOR_DEFAULTS | saved
        self._tower: dict[str, Any] = TOWER_DEFAULTS | checkpoint.config.get("vision_config", {})
        if self._tower["hidden_act"] != TOWER_DEFAULTS["hidden_act"]:
            raise SetupError(f"a tower with {self._tower['hidden_act']!r} is not supported")
        for step in ("do_resize", "do_rescale", "do_normalize"):
            if not options[step]:
                raise SetupError(f"an image processor with {step} off is not supported")
        self._factor: int = checkpoint.config.get("scale_factor", 2)
        self._tile: int = options["max_image_size"]["longest_edge"]
        self._longest: int = options["size"]["longest_edge"]
        self._splits: bool = options["do_image_splitting"]
        self._resample = Resampling(options["resample"])
        self._normalisation = options["rescale_factor"], options["image_mean"], options["image_std"]
        self.version = f"idefics3 1 {self._tile} {self._normalisation}"
        self.unit_shape: tuple[int, ...] = (self._tile, self._tile, 3)
        self.unit_tokens: int = (self._tile // self._tower["patch_size"] // self._factor) ** 2

    def layout(self, width: int, height: int, low_detail: bool) -> tuple[int, ...]:
        if low_detail or not self._splits:
            return 0, 0
        width, height = self._fitted(width, height)
        tile, aspect = self._tile, width / height
        if width >= height:
            columns = -(-width // tile)
            rows = max(1, -(-int(columns * tile / aspect) // tile))
        else:
            rows = -(-height // tile)
            columns = max(1, -(-int(rows * tile * aspect) // tile))
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        """The size after the first resampling, which sets the longer edge."""
        for longest, even in ((self._longest, True), (LONGEST_EDGE_LIMIT, False)):
            if even or max(width, height) > longest:
                aspect = width / height
                short = int(longest / aspect if width >= height else longest * aspect)
                short = max(1, short + short % 2 * even)
                width, height = (longest, short) if width >= height else (short, longest)
        return width, height

    def cut(self, picture: Image, layout: tuple[int, ...]) -> list[UnitData]:
        (rows, columns), tile = layout, self._tile
        picture = picture.resize(self._fitted(*picture.size), self._resample)
        if rows:
            picture = picture.resize((columns * tile, rows * tile), self._resample)
        corners = [(x * tile, y * tile) for y in range(rows) for x in range(columns)]
        tiles = [picture.crop((x, y, x + tile, y + tile)) for x, y in corners]
        tiles.append(picture.resize((tile, tile), self._resample))
        return [UnitData(tile.tobytes(), self.unit_shape) for tile in tiles]

    def expand(self, layout: tuple[int, ...]) -> str:
        (rows, columns), unit = layout, self.placeholder * self.unit_tokens
        lines = [
            "".join(f"{FENCE}<row_{y + 1}_col_{x + 1}>{unit}" for x in range(columns))
            for y in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if rows else ""
        return f"{grid}{FENCE}<global-img>{unit}{FENCE}"

    def load_tower(self, weights: Weights, kernels: Kernels, max_units: int) -> Tower:
        from triptych.runners.layers.siglip import ShuffledSiglip, SiglipTower

        tower = SiglipTower(
            self._tower, "model.vision_model", weights, kernels, self._tile, max_units
        )
        projector = "model.connector.modality_projection.proj"
        return ShuffledSiglip(
            tower, projector, self._factor, self._normalisation, weights, kernels, max_units
        )
