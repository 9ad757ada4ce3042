"""Qwen3-VL-Embedding, with a vector for each input, and ColQwen2, with one for each token."""

from dataclasses import replace
from typing import Any

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import Modality
from triptych.runners.interface.task import Task
from triptych.runners.layers.decoder_config import DecoderConfig, PoolingHead
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.pooling.config import MODEL_CONFIG, PoolingConfig, read_prompts
from triptych.runners.models.pooling.family import refuse_own_code
from triptych.runners.models.qwen_vl.family import Qwen2Vl, Qwen3Vl, Qwen25Vl
from triptych.runners.models.qwen_vl.processor import IMAGE, WRAPPED

# What transformers' ColQwen2Processor uses if a checkpoint has saved none of its own.
PAGE_PROMPT = f"<|im_start|>user\n{WRAPPED(IMAGE)}Describe the image.<|im_end|><|endoftext|>"
QUERY_PREFIX = "Query: "


class Qwen3VlEmbedder(Qwen3Vl):
    """Reads its input as a chat. The vector is the hidden state of the last token."""

    tasks = (Task.EMBED,)
    # sentence-transformers saves a model that it has tuned without the prefix.
    renames = (*Qwen3Vl.renames, (r"^(?=language_model\.)", "model."))

    def __init__(self, checkpoint: Checkpoint) -> None:
        refuse_own_code(checkpoint)
        super().__init__(checkpoint)
        self.pooling = PoolingConfig.read(checkpoint)
        if self.pooling.mode != "lasttoken" and checkpoint.read_json("1_Pooling/config.json"):
            raise SetupError(f"a qwen3_vl embedder must pool by lasttoken, not {self.pooling.mode}")
        self.prompts, self.default_prompt = read_prompts(checkpoint)
        width = self.decoder.hidden
        stated = checkpoint.read_json(MODEL_CONFIG).get("truncate_dim")
        self.dimensions: int = min(stated or width, width)
        # With no file of sentence-transformers' to say otherwise, it is as in Qwen's own code.
        module = checkpoint.read_json("sentence_bert_config.json")
        options = (module.get("processing_kwargs") or {}).get("chat_template") or {}
        self.adds_generation_prompt = bool(options.get("add_generation_prompt", not module))

    def read_decoder_config(self) -> DecoderConfig:
        config = super().read_decoder_config()
        return replace(config, pooling_head=PoolingHead(config.hidden))


class ColQwen2(Qwen2Vl):
    """Projects each token's hidden state to a short vector, for late interaction.

    A picture has M-RoPE positions, as in training. transformers 5 numbers its tokens in a row.
    """

    tasks = (Task.EMBED,)
    renames = ((r"^vlm\.(model\.)?", "model."), *Qwen2Vl.renames)

    def __init__(self, checkpoint: Checkpoint) -> None:
        refuse_own_code(checkpoint)
        super().__init__(checkpoint)
        del self.processor.markers[Modality.VIDEO]
        self.processor.options = ("min_pixels", "max_pixels")
        saved = checkpoint.read_json("processor_config.json")
        self.page_prompt: str = saved.get("visual_prompt_prefix") or PAGE_PROMPT
        self.query_prefix: str = saved.get("query_prefix") or QUERY_PREFIX

    def read_config(self) -> dict[str, Any]:
        """The backbone's config, where its family expects it."""
        config = super().read_config()
        self.dimensions: int = config["embedding_dim"]
        return dict(config["vlm_config"])

    def read_decoder_config(self) -> DecoderConfig:
        head = PoolingHead(self.dimensions, "embedding_proj_layer")
        return replace(super().read_decoder_config(), pooling_head=head)


class ColQwen25(ColQwen2):
    processor_class = Qwen25Vl.processor_class
    encoder_loader = Qwen25Vl.encoder_loader


BACKBONES = {"qwen2_vl": ColQwen2, "qwen2_5_vl": ColQwen25}


def late_interaction_family(checkpoint: Checkpoint) -> type[ModelFamily] | None:
    """Returns None for a model of another kind. Raises SetupError."""
    kind = checkpoint.config.get("model_type")
    if kind == "colpali":
        cause = "its PaliGemma attends both ways over a whole prompt, and LM replicas cannot"
        raise SetupError(f"a colpali embedder is not supported: {cause}; use colqwen2")
    if kind != "colqwen2":
        return None
    backbone = (checkpoint.config.get("vlm_config") or {}).get("model_type", "qwen2_vl")
    if backbone not in BACKBONES:
        raise SetupError(f"a colqwen2 on {backbone} is not supported; use {', '.join(BACKBONES)}")
    return BACKBONES[backbone]
