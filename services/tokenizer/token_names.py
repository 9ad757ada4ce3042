"""The names of a checkpoint's special tokens, which its small files give without a vocabulary."""

from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.tokenizer import Tokenizer


class StatedTokenNames:
    """The names that the tokenizer's configs state. Some leave the ids to tokenizer.json."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read_json("tokenizer_config.json")
        stated = checkpoint.read_json("special_tokens_map.json") | config
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in stated.items()}
        self.named_tokens = {
            key: text
            for key, text in texts.items()
            if key.endswith("_token") and isinstance(text, str)
        }
        added = config.get("added_tokens_decoder", {}).items()
        self.added_tokens = checkpoint.read_json("added_tokens.json")
        self.added_tokens |= {token["content"]: int(id_) for id_, token in added}


# Templates and end tokens depend only on `named_tokens` and `added_tokens`, which both types have.
TokenNames = Tokenizer | StatedTokenNames
