"""Whisper: the decoder attends to one window of sound, and its prompt says what to write."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import EncoderSpec
from triptych.runners.interface.task import Task
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.whisper.processor import WhisperProcessor
from triptych.runners.models.whisper.tokens import WhisperTokens

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader
    from triptych.runners.layers.workspace import Sublayer


class Whisper(DecoderFamily):
    tasks = (Task.TRANSCRIPTION, Task.REALTIME)
    encoder_prefixes = ("model.encoder.",)
    renames = ((r"^model\.decoder\.layer_norm\.", "model.decoder.norm."), ("^proj_out", "lm_head"))

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.audio, self.special_tokens = WhisperProcessor(checkpoint), WhisperTokens(checkpoint)
        self.logits_processor = self.special_tokens

    @property
    def encoder_spec(self) -> EncoderSpec:
        return self.audio

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.layers.whisper_encoder import WhisperEncoder

        return WhisperEncoder(self.config, self.audio.features, weights.at("model.encoder"))

    def read_decoder_config(self) -> DecoderConfig:
        c = self.config
        if c.get("scale_embedding"):
            raise SetupError("a Whisper with scale_embedding is not supported")
        like_llama = {
            "hidden_size": c["d_model"],
            "intermediate_size": c["decoder_ffn_dim"],
            "num_hidden_layers": c["decoder_layers"],
            "num_attention_heads": c["decoder_attention_heads"],
            "vocab_size": c["vocab_size"],
            "max_position_embeddings": c["max_target_positions"],
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0,
            "rope_theta": 1.0,
            "hidden_act": "silu",
            "activation": c["activation_function"],
        }
        return DecoderConfig.read(like_llama, "model.decoder")

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        from triptych.runners.models.whisper.layers import whisper_layer

        return whisper_layer(self.decoder, index, weights)

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.models.whisper.layers import WhisperState

        return WhisperState(self.decoder, weights, self.special_tokens)
