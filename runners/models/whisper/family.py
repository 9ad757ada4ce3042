"""Whisper: the decoder attends to one window of sound, and its prompt says what to write."""

from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import EncoderSpec
from triptych.runners.interface.task import Task
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.whisper.processor import WhisperProcessor
from triptych.runners.models.whisper.tokens import WhisperTokens


class Whisper(DecoderFamily):
    tasks = (Task.TRANSCRIPTION, Task.REALTIME)
    encoder_prefixes = ("model.encoder.",)
    renames = ((r"^model\.decoder\.layer_norm\.", "model.decoder.norm."), ("^proj_out", "lm_head"))
    encoder_loader = "triptych.runners.models.whisper.tower:load_encoder"
    layer_loader = "triptych.runners.models.whisper.layers:whisper_layer"
    state_loader = "triptych.runners.models.whisper.layers:WhisperState"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.audio = WhisperProcessor(self)
        self.special_tokens = WhisperTokens(checkpoint)
        self.logits_processor = self.special_tokens

    @property
    def encoder_spec(self) -> EncoderSpec:
        return self.audio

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
