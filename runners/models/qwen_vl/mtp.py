"""Qwen3.5's MTP head."""

from triptych.runners.layers.mtp import MtpHead
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading.shard import MatrixSlice
from triptych.runners.models.llama.layers import llama_layer
from triptych.runners.models.qwen_vl.family import Qwen35


def load_mtp_head(family: Qwen35, weights: WeightLoader) -> MtpHead | None:
    if "mtp.fc.weight" not in weights:
        return None
    config = family.decoder
    weights = weights.at("mtp")
    width = config.hidden
    *norms, last_norm = (
        weights.norm(name, width, config.epsilon, config.norm_offset)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    )
    from_embedding, from_hidden = (
        weights.linear({"fc": MatrixSlice((width, 2 * width), range(width), columns)}, norm)
        for columns, norm in zip((range(width), range(width, 2 * width)), norms, strict=True)
    )
    layer = llama_layer(config, weights.at("layers.0"))
    return MtpHead(from_embedding, from_hidden, layer, last_norm)
