"""What NxD Inference can serve, known without importing it."""

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import INTEGERS
from triptych.runners.loading.layout import WeightLayout

# The SDK's package and class for each model type. Its own class for Mistral ignores head_dim and
# RoPE scaling, and the one for Llama has the same layers.
MODELS = {
    "llama": ("llama", "NeuronLlamaForCausalLM"),
    "mistral": ("llama", "NeuronLlamaForCausalLM"),
    "qwen2": ("qwen2", "NeuronQwen2ForCausalLM"),
    "qwen3": ("qwen3", "NeuronQwen3ForCausalLM"),
    "qwen3_vl": ("qwen3_vl", "NeuronQwen3VLForCausalLM"),
    "mllama": ("mllama", "NeuronMllamaForCausalLM"),
}
TRACED = ("idefics3", "smolvlm", "llava", "llava_next")  # All their units have one shape.
TAKES_EMBEDDINGS = "qwen3_vl"
TAKES_PIXELS = "mllama"
# Its decode steps attend to padding tiles, and it gives every picture one tile's aspect ratio.
NO_PICTURES = "on Neuron, mllama takes no pictures, since NxD Inference computes them wrongly"


def check_support(family: WeightLayout, precision: str, lm: bool, encoder: bool) -> None:
    """Raises SetupError if a Neuron pool cannot run the model's LM or encoder, as asked."""
    kind = family.model_type
    if precision in INTEGERS or family.quantization.name:
        raise SetupError("Neuron takes neither int16, int8, int4 nor a quantised checkpoint")
    if lm and kind not in MODELS:
        raise SetupError(f"NxD Inference has no {kind}; it has {', '.join(MODELS)}")
    if lm and (setting := _ignored_setting(family)):
        raise SetupError(f"NxD Inference cannot compute a {kind} with {setting}")
    if kind == TAKES_PIXELS and not (lm and encoder):
        raise SetupError("Neuron's mllama takes pixels, so it needs the topology epd")
    if encoder and kind not in (*TRACED, TAKES_PIXELS):
        raise SetupError(f"a Neuron encoder needs units of one shape, which {kind} lacks")


def _ignored_setting(family: WeightLayout) -> str | None:
    """Names a setting that the SDK's Qwen classes lack. Most would answer wrongly, and not fail."""
    if not family.model_type.startswith("qwen"):
        return None
    text = family.text_config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if (scaling := rope.get("rope_type", rope.get("type"))) not in (None, "default", "mrope"):
        return f"RoPE scaling of type {scaling!r}"
    return "attention_bias" if family.model_type != "qwen2" and text["attention_bias"] else None


def can_trace_encoder(family: WeightLayout) -> bool:
    return family.model_type in TRACED


def cluster_error(family: WeightLayout, adapters: bool, mixed: bool) -> tuple[str, str] | None:
    """Returns the config key at fault and the cause, if a cluster with Neuron pools cannot work.
    A cluster is `mixed` if it also computes on other devices."""
    if adapters:
        return "adapters", "Neuron cannot apply adapters"
    if family.model_type == TAKES_PIXELS and mixed:
        return "pools", "Neuron's mllama takes pixels, so it works with no other device"
    return None
