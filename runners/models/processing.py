"""What the families' preprocessing shares."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    MediaProcessor,
    Modality,
    Pixels,
    UnitData,
)
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import WeightLayout

SIGLIP_DEFAULTS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": Resampling.BILINEAR}
CLIP_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
TORCH_FILTERS: dict[int, str] = {Resampling.BILINEAR: "bilinear", Resampling.BICUBIC: "bicubic"}
LONGEST_STRIP = 64  # In crops. Of a longer picture, only the part that is kept gets resized.
WHISPER_FEATURES = {"sampling_rate": 16_000, "chunk_length": 30, "n_fft": 400, "hop_length": 160}


def saved_options(checkpoint: Checkpoint, processor: str, file: str) -> dict[str, Any]:
    """Reads a processor's options from processor_config.json, or else from its own `file`."""
    nested = checkpoint.read_json("processor_config.json").get(processor)
    saved = nested or checkpoint.read_json(file)
    return {key: value for key, value in saved.items() if value is not None}


class VisionProcessor(MediaProcessor):
    """What the native vision models' processors share. Unless a subclass says otherwise, a picture
    is resized to its plan's size and is one unit, and every unit has the `typical_shape`."""

    def __init__(self, family: WeightLayout, name: str, defaults: dict[str, Any]) -> None:
        """`name` begins the version. `defaults` has image options that a checkpoint may omit."""
        self.tower_config = family.config["vision_config"]
        self.image_options = _image_options(family.checkpoint, defaults)
        self.resample = Resampling(self.image_options["resample"])
        self.markers = {Modality.IMAGE: self.placeholders[0]}
        self.version = f"{name} {self.normalization}"

    @property
    def normalization(self) -> list[Any]:
        return [self.image_options[key] for key in ("rescale_factor", "image_mean", "image_std")]

    @property
    def patch(self) -> int:
        """The side of a patch, in pixels."""
        return int(self.tower_config["patch_size"])

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        return (to_unit(resize(picture, plan.size, self.resample)) for picture in pictures)

    def patches(self, shape: tuple[int, ...]) -> int:
        return (shape[0] // self.patch) ** 2 if shape == self.typical_shape else 0

    def patches_in_cells(self, shape: tuple[int, ...], cell: int) -> int:
        """`patches`, for a picture of any size whose sides are multiples of `cell`."""
        if shape[2:] != (3,) or shape[0] % cell or shape[1] % cell:
            return 0
        return shape[0] * shape[1] // self.patch**2


def _image_options(checkpoint: Checkpoint, defaults: dict[str, Any]) -> dict[str, Any]:
    if not (saved := saved_options(checkpoint, "image_processor", "preprocessor_config.json")):
        checkpoint.report_missing("preprocessor_config.json")
    if not (defaults | saved).get("do_normalize", True):
        saved |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    for step in ("do_resize", "do_rescale"):
        if not saved.get(step, True):
            raise SetupError(f"an image processor with {step} off is not supported")
    return {"rescale_factor": 1 / 255, "resample": Resampling.BICUBIC} | defaults | saved


def video_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return saved_options(checkpoint, "video_processor", "video_preprocessor_config.json")


def audio_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return saved_options(checkpoint, "feature_extractor", "preprocessor_config.json")


def whisper_features(checkpoint: Checkpoint) -> dict[str, int]:
    saved = audio_options(checkpoint)
    return {key: saved.get(key, default) for key, default in WHISPER_FEATURES.items()}


def resize(pixels: Pixels, size: tuple[int, int], resample: int) -> Pixels:
    """Gives the pixels of transformers' default back end, torch, which is several times as fast as
    Pillow. For filters that older versions of torch lack, it gives those of its Pillow back end."""
    if size == pixels.shape[1::-1]:
        return pixels
    if resample not in TORCH_FILTERS:
        return np.asarray(as_image(pixels).resize(size, Resampling(resample)))
    import torch  # A gateway imports this module, and no torch.

    batch = torch.from_numpy(np.require(pixels, requirements=("C", "W")))[None].permute(0, 3, 1, 2)
    mode = TORCH_FILTERS[resample]
    resized = torch.nn.functional.interpolate(batch, size[::-1], mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def with_shortest_edge(metadata: MediaMetadata, edge: int) -> tuple[int, int]:
    """Returns a picture's width and height, once it is scaled so that the shorter is `edge`."""
    short = min(metadata.width, metadata.height)
    return int(edge * metadata.width / short), int(edge * metadata.height / short)


def centre_crop(pixels: Pixels, plan: MediaPlan, resample: Resampling) -> Pixels:
    """Resizes a picture to the plan's `resized`, and keeps a square of its `size` in the middle."""
    tile = plan.size[0]
    left, top = ((side - tile) // 2 for side in plan.resized)
    if max(plan.resized) <= LONGEST_STRIP * tile:
        return resize(pixels, plan.resized, resample)[top : top + tile, left : left + tile]
    image = as_image(pixels)
    x = image.width / plan.resized[0]
    y = image.height / plan.resized[1]
    right = min(image.width, (left + tile) * x)
    bottom = min(image.height, (top + tile) * y)
    return np.asarray(image.resize(plan.size, resample, (left * x, top * y, right, bottom)))


def as_image(pixels: Pixels) -> Image.Image:
    mode = "RGBX"[: pixels.shape[2]]
    data = np.ascontiguousarray(pixels)
    return Image.frombuffer(mode, pixels.shape[1::-1], data, "raw", mode, 0, 1)


def rgb(pixels: Pixels) -> Pixels:
    """Copies a picture's three colours into an array of their own."""
    if pixels.shape[2] == 3:
        return pixels.copy()
    colours = np.empty((*pixels.shape[:2], 3), np.uint8)
    for channel in range(3):  # This is four times as fast as one copy of all three.
        colours[..., channel] = pixels[..., channel]
    return colours


def as_unit(values: Pixels) -> UnitData:
    return UnitData(values.reshape(-1).data, values.shape)


def to_unit(pixels: Pixels) -> UnitData:
    return as_unit(rgb(pixels))


def on_black(pixels: Pixels, size: tuple[int, int], left: int = 0, top: int = 0) -> Pixels:
    canvas = np.zeros((size[1], size[0], pixels.shape[2]), np.uint8)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


def split_into_tiles(pixels: Pixels, tile: int) -> list[Pixels]:
    """Cuts a picture into square tiles, row by row."""
    tops = range(0, pixels.shape[0], tile)
    lefts = range(0, pixels.shape[1], tile)
    return [pixels[y : y + tile, x : x + tile] for y in tops for x in lefts]
