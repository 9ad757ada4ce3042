"""How BERT's relatives differ from it. Imports no torch."""

from typing import Any

from triptych.runners.interface.errors import SetupError

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "mpnet")
MPNET_BUCKETS = 32


def padding_token(config: dict[str, Any]) -> int | None:
    """Returns the id after which positions are counted. BERT counts from 0, so it has none."""
    by_type = {"bert": None, "mpnet": 1}
    return by_type.get(config["model_type"], config["pad_token_id"])


def classifier_modules(config: dict[str, Any]) -> tuple[str, str]:
    """Names the two linear modules that turn the first token's hidden state into a logit."""
    if config["model_type"] == "bert":
        return "pooler.dense", "classifier"
    return "classifier.dense", "classifier.out_proj"


def usable_positions(config: dict[str, Any]) -> int:
    """Returns the most tokens in a text. Refuses a variant whose attention is not BERT's own."""
    kind = config["model_type"]
    padding = padding_token(config)
    if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
        raise SetupError(f"a {kind} with {positions} positions is not supported")
    if config.get("is_decoder"):
        raise SetupError(f"a {kind} with is_decoder is not supported")
    if kind == "mpnet" and config["relative_attention_num_buckets"] != MPNET_BUCKETS:
        raise SetupError(f"an mpnet's relative_attention_num_buckets must be {MPNET_BUCKETS}")
    return int(config["max_position_embeddings"]) - (0 if padding is None else padding + 1)
