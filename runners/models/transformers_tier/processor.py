"""Plans pictures with a model's own processor. A unit is a picture's pixels, as it came."""

import functools
import inspect
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import PIL.Image
from PIL.Image import Image, Resampling

from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    MediaProcessor,
    Modality,
    Pixels,
    ProcessingOptions,
    UnitData,
    consecutive_units,
)
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.inquiry import one_line
from triptych.runners.loading.model_config import auto_config
from triptych.runners.models import processing
from triptych.runners.models.transformers_tier.architecture import refusal

LOW_DETAIL_PIXELS = 512 * 512
DEFAULT_PIXELS = 1 << 24  # For a processor whose files state no larger limit.
# Processors refuse a picture that is thinner than a token, or a long strip. Those are stretched.
SHORTEST_EDGE = 32
LONGEST_RATIO = 100
PIXELS_PER_PATCH = 14 * 14  # Only an estimate, for the size of a batch.
PLANNED_SIZES = 1024


class TransformersProcessor(MediaProcessor):
    """A size is planned by processing a blank picture once. Encoders process the real ones."""

    options = ("max_pixels",)
    typical_shape = (224, 336, 3)

    def __init__(self, checkpoint: Checkpoint, placeholder: int) -> None:
        self._checkpoint = checkpoint
        self.placeholder = placeholder
        saved = processing.saved_options(checkpoint, "image_processor", "preprocessor_config.json")
        if not saved:
            checkpoint.report_missing("preprocessor_config.json")
        if not checkpoint.has_vocabulary():
            checkpoint.report_missing("tokenizer.json")
        self._can_load = saved and checkpoint.has_vocabulary()
        self.version = f"transformers 1 {saved} {checkpoint.read_json('processor_config.json')}"
        size = saved.get("size")
        # A processor that limits a picture's area has that limit under one of these names.
        longest_edge = size.get("longest_edge") if isinstance(size, dict) else None
        self.default_pixels = max(DEFAULT_PIXELS, saved.get("max_pixels") or 0, longest_edge or 0)
        self._expansion = functools.lru_cache(PLANNED_SIZES)(self._expand)
        self._tokenizer_lock = threading.Lock()

    @functools.cached_property
    def _own(self) -> Any:
        """The processor, with none of its parts for video or sound. Those may need torchvision."""
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        folder = self._checkpoint.folder
        config = auto_config(self._checkpoint.folder)
        try:
            kind = transformers.PROCESSOR_MAPPING[type(config)]
            parts = dict.fromkeys(kind.get_attributes()) | {
                "image_processor": AutoImageProcessor.from_pretrained(
                    folder, trust_remote_code=False, backend="pil"
                ),
                "tokenizer": transformers.AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                ),
            }
            saved = self._checkpoint.read_json("processor_config.json")
            known = inspect.signature(kind).parameters
            unchecked = type(
                kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None}
            )
            own = unchecked(**{key: value for key, value in saved.items() if key in known} | parts)
            if not isinstance(own.image_token, str):
                own.image_token = own.image_token.content
        except Exception as error:
            cause = f"its processor does not load: {one_line(error)}"
            if "torchvision" in str(error).lower() and not find_spec("torchvision"):
                cause = "its processor needs `pip install torchvision`"
            raise refusal(config, cause) from None
        return own

    @property
    def markers(self) -> Mapping[Modality, str]:  # type: ignore[override]
        return {Modality.IMAGE: self._own.image_token} if self._can_load else {}

    @property
    def placeholders(self) -> tuple[str, ...]:  # type: ignore[override]
        if not self._can_load:
            return ()
        return (self._own.tokenizer.convert_ids_to_tokens(self.placeholder),)

    def inputs(self, picture: Image, around: str = "") -> dict[str, Any]:
        """Returns the model's inputs for a picture, with some text before and after it."""
        own = self._own
        with self._tokenizer_lock:  # Each call sets the tokenizer's options anew.
            text = [around + own.image_token + around]
            return dict(
                own(text=text, images=[picture], add_special_tokens=False, return_tensors="pt")
            )

    def check(self) -> None:
        """Raises SetupError if the processor does more than replace a picture's marker."""
        size = self.typical_shape[1::-1]
        tokenizer = self._own.tokenizer
        spliced = tokenizer.encode(f"a{self._expansion(size)[0]}a", add_special_tokens=False)
        if self.inputs(PIL.Image.new("RGB", size), "a")["input_ids"][0].tolist() != spliced:
            config = auto_config(self._checkpoint.folder)
            raise refusal(config, "its processor rewrites the text around a picture")

    def _expand(self, size: tuple[int, int]) -> tuple[str, int, tuple[int, ...]]:
        """Returns a picture's text, its placeholders' count, and any grid that they form."""
        inputs = self.inputs(PIL.Image.new("RGB", size))
        ids = inputs["input_ids"][0].tolist()
        grid = ()
        rows = ids.count(self.placeholder)
        if "image_grid_thw" in inputs:
            sides = inputs["image_grid_thw"][0, 1:].tolist()
            grid = tuple(side // math.isqrt(math.prod(sides) // rows) for side in sides)
        return self._own.tokenizer.decode(ids, clean_up_tokenization_spaces=False), rows, grid

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        most = min(
            options.max_pixels or options.most_pixels,
            LOW_DETAIL_PIXELS if options.low_detail else math.inf,
        )
        shrink = max(1, math.sqrt(metadata.width * metadata.height / most))
        width, height = (
            max(SHORTEST_EDGE, int(side / shrink)) for side in (metadata.width, metadata.height)
        )
        size = min(width, LONGEST_RATIO * height), min(height, LONGEST_RATIO * width)
        text, rows, grid = self._expansion(size)
        return MediaPlan(metadata.kind, size, text, consecutive_units(1, rows), grid)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        return (
            processing.to_unit(processing.resize(picture, plan.size, Resampling.BICUBIC))
            for picture in pictures
        )

    def patches(self, shape: tuple[int, ...]) -> int:
        known = (
            shape[2:] == (3,) and SHORTEST_EDGE <= min(shape[:2]) >= max(shape[:2]) / LONGEST_RATIO
        )
        return shape[0] * shape[1] // PIXELS_PER_PATCH if known else 0
