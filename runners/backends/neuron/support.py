"""What NxD Inference can serve, known without importing it."""

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.layout import WeightLayout

# The SDK's class for each model type, which is also the name of the SDK's package for it.
MODELS = {
    "llama": "NeuronLlamaForCausalLM",
    "mistral": "NeuronMistralForCausalLM",
    "qwen2": "NeuronQwen2ForCausalLM",
    "qwen3": "NeuronQwen3ForCausalLM",
    "qwen3_vl": "NeuronQwen3VLForCausalLM",
    "mllama": "NeuronMllamaForCausalLM",
}
TRACED = ("idefics3", "smolvlm", "llava", "llava_next")  # All their units have one shape.
TAKES_PIXELS = "mllama"


def check_support(family: WeightLayout, precision: str, lm: bool, encoder: bool) -> None:
    """Raises SetupError if a Neuron pool cannot run the model's LM or encoder, as asked."""
    kind = family.model_type
    if precision in ("int8", "int4") or family.quantization.name:
        raise SetupError("Neuron takes neither int8, int4 nor a quantised checkpoint")
    if lm and kind not in MODELS:
        raise SetupError(f"NxD Inference has no {kind}; it has {', '.join(MODELS)}")
    if kind == TAKES_PIXELS and not (lm and encoder):
        raise SetupError("Neuron's mllama takes pixels, so it needs the topology epd")
    if encoder and kind not in (*TRACED, TAKES_PIXELS):
        raise SetupError(f"a Neuron encoder needs units of one shape, which {kind} lacks")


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
