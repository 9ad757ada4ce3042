"""Fills in the keys that a checkpoint's config leaves to its transformers class.

config_defaults.json has those classes' defaults by model type, because importing the classes would
import torch into the gateway. A test holds the file to transformers.
"""

import json
from pathlib import Path
from typing import Any

DEFAULTS = json.loads(Path(__file__).with_suffix(".json").read_bytes())
# The other name under which transformers accepts a key.
ALIASES = dict.fromkeys(("num_heads", "attention_heads"), "num_attention_heads")
ALIASES |= {"num_local_experts": "num_experts", "depth": "num_hidden_layers"}


def with_defaults(model_type: str, config: dict[str, Any]) -> dict[str, Any]:
    defaults = DEFAULTS[model_type].items()
    return {key: config.get(ALIASES.get(key, key), value) for key, value in defaults} | config
