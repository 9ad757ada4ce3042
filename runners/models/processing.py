"""What the families' preprocessing shares."""

from collections.abc import Iterable, Iterator
from typing import Any

from PIL.Image import Image, Resampling

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import MediaPlan, UnitData
from triptych.runners.loading.checkpoint import Checkpoint

HALF_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_NORMALIZATION = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
WHISPER_FEATURES = {"sampling_rate": 16_000, "chunk_length": 30, "n_fft": 400, "hop_length": 160}


def saved_options(checkpoint: Checkpoint, processor: str, file: str) -> dict[str, Any]:
    """Reads a processor's options from processor_config.json, or else from its own `file`."""
    nested = checkpoint.read_json("processor_config.json").get(processor)
    saved = nested or checkpoint.read_json(file)
    return {key: value for key, value in saved.items() if value is not None}


def image_options(checkpoint: Checkpoint, defaults: dict[str, Any]) -> dict[str, Any]:
    if not (saved := saved_options(checkpoint, "image_processor", "preprocessor_config.json")):
        checkpoint.report_missing("preprocessor_config.json")
    if not (defaults | saved).get("do_normalize", True):
        saved |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    for step in ("do_resize", "do_rescale"):
        if not saved.get(step, True):
            raise SetupError(f"an image processor with {step} off is not supported")
    return {"rescale_factor": 1 / 255} | defaults | saved


def video_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return saved_options(checkpoint, "video_processor", "video_preprocessor_config.json")


def audio_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return saved_options(checkpoint, "feature_extractor", "preprocessor_config.json")


def whisper_features(checkpoint: Checkpoint) -> dict[str, int]:
    saved = audio_options(checkpoint)
    return {key: saved.get(key, default) for key, default in WHISPER_FEATURES.items()}


def normalization_key(options: dict[str, Any]) -> str:
    return str([options[key] for key in ("rescale_factor", "image_mean", "image_std")])


def to_unit(picture: Image) -> UnitData:
    return UnitData(picture.tobytes(), (picture.height, picture.width, 3))


def resized_units(
    pictures: Iterable[Image], plan: MediaPlan, options: dict[str, Any]
) -> Iterator[UnitData]:
    """Makes a unit of each picture, at the plan's size."""
    resample = Resampling(options["resample"])
    return (to_unit(picture.resize(plan.size, resample)) for picture in pictures)


def split_into_tiles(picture: Image, tile: int) -> list[Image]:
    """Cuts a picture into square tiles, row by row."""
    tops, lefts = range(0, picture.height, tile), range(0, picture.width, tile)
    return [picture.crop((x, y, x + tile, y + tile)) for y in tops for x in lefts]
