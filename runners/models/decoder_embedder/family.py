"""A Llama-like decoder with sentence-transformers' pooling in place of its LM head."""

from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.models.pooling.family import Embedder

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class DecoderEmbedder(Embedder):
    renames = ((r"^(?=embed_tokens|layers\.|norm\.)", "model."),)  # Saved with no LM head.
    encoder_loader = "triptych.runners.models.decoder_embedder.tower:load_embedder"

    def read_architecture(self) -> int:
        self.backbone = config = DecoderConfig.read(self.config, "model")
        raw = config.raw
        for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
            if raw.get(key, causal) != causal:
                cause = f"its config has {key}: {str(raw[key]).lower()}"
                raise SetupError(f"a decoder that attends both ways is not supported; {cause}")
        slides = "sliding_attention" in raw.get("layer_types", ["sliding_attention"])
        window: int | None = raw.get("sliding_window")
        if slides and window and raw.get("use_sliding_window", True):
            self.window = window  # Within its window, sliding attention is full attention.
        return min(config.max_positions, self.window or config.max_positions)
