"""CLIP's towers."""

from collections.abc import Sequence

from torch import Tensor

from triptych.runners.layers.clip import ClipEmbedding
from triptych.runners.layers.tower import EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.dual_encoder.family import Clip
from triptych.runners.models.dual_encoder.towers import DualTowers, OneRowEncoder, TextTower
from triptych.runners.models.pooling.units import Text

# Older configs name this token as the end of a text. Their real one is the highest of all.
WRONG_END_TOKEN = 2


def load_towers(family: Clip, weights: WeightLoader) -> DualTowers:
    return DualTowers(ClipPictures(family, weights), ClipTexts(family, weights))


class ClipPictures:
    """Embeds each picture by its class token."""

    def __init__(self, family: Clip, weights: WeightLoader) -> None:
        config = family.processor.tower_config
        vision = weights.at("vision_model")
        self._embed = ClipEmbedding(config, family.processor.image_options, vision)
        self._encoder = OneRowEncoder(config, vision, "post_layernorm", row=0, causal=False)
        shape = family.read_width(), config["hidden_size"]
        self._head = weights.sensitive_linear("visual_projection", *shape)

    def __call__(self, pictures: Sequence[Tensor], run: EncoderPass) -> Tensor:
        lengths = [self._embed.length] * len(pictures)
        rows = self._encoder.encode(self._embed.embed(pictures, run), lengths, run)
        return run.linear(rows, self._head)


class ClipTexts(TextTower):
    """Embeds each text by its first end token. Attention is causal, so what follows is dropped."""

    def __init__(self, family: Clip, weights: WeightLoader) -> None:
        config = family.text_config
        shape = family.read_width(), config["hidden_size"]
        head = weights.sensitive_linear("text_projection", *shape)
        super().__init__(config, weights.at("text_model"), head, causal=True)
        self._end_token: int = config["eos_token_id"]

    def __call__(self, texts: Sequence[Text], run: EncoderPass) -> Tensor:
        return super().__call__([text[: self._end_of(text) + 1] for text in texts], run)

    def _end_of(self, text: Text) -> int:
        ids = text["id"]
        if self._end_token == WRONG_END_TOKEN:
            return int(ids.argmax())
        return int((ids == self._end_token).argmax())
