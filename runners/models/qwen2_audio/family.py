"""Qwen2-Audio: Whisper's encoder in front of a Qwen2 decoder."""

from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.qwen2_audio.processor import Qwen2AudioProcessor


class Qwen2Audio(Llama):
    prefix = "model.language_model"
    renames = (*NESTED_NAMES, (r"^audio_tower", "model.audio_tower"))
    encoder_prefixes = ("model.audio_tower.", "model.multi_modal_projector.")
    processor_class = Qwen2AudioProcessor
    processor: Qwen2AudioProcessor
    encoder_loader = "triptych.runners.models.qwen2_audio.tower:Qwen2AudioTower"
