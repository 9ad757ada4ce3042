"""Checkpoints and an adapter with random weights, made on the device since that is quick."""

import json
import random
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer

from support import tiny
from support.families import QWEN_TOKENS

SPREAD = 0.02
SHARD_TENSORS = 12
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


def text_config(scale):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return transformers.Qwen2Config(**scale.decoder, **ids, max_position_embeddings=32_768)


def vision_config(scale):
    eighth, words = scale.head_dim // 8, _base_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e6}
    rope["mrope_section"] = [eighth, 3 * eighth // 2, 4 * eighth - eighth - 3 * eighth // 2]
    names = ("vision_start", "vision_end", "image", "video")
    return transformers.Qwen2_5_VLConfig(
        text_config=scale.decoder | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=scale.tower | {"out_hidden_size": scale.decoder["hidden_size"]},
        **{
            f"{name}_token_id": words.convert_tokens_to_ids(token)
            for name, token in zip(names, QWEN_TOKENS, strict=True)
        },
    )


def _base_tokenizer():
    return tiny.tokenizer(tiny.VISION_TEMPLATE.replace("<image>", MARKER), special=QWEN_TOKENS)


def fill_vocabulary(folder, size):
    """Fills the vocabulary up with made-up words, since a grammar's mask costs by its size."""
    source, chance = json.loads((path := folder / "tokenizer.json").read_text()), random.Random(0)
    vocabulary = source["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in source["added_tokens"]}
    while len(vocabulary) < size:
        word = "".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9)))
        vocabulary.setdefault(chance.choice(["", "Ġ"]) + word, len(vocabulary))
    Tokenizer.from_str(json.dumps(source)).save(str(path))


def _shapes(model_class, config):
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in model_class(config).state_dict().items()}


def _random(shape, scale, device):
    return torch.randn(shape, device=device, dtype=getattr(torch, scale.precision)).mul_(SPREAD)


def _int4(outputs, inputs, size, device):
    words = torch.randint(2**32, (inputs // 8, outputs), device=device) - 2**31
    return {
        "qweight": words.int(),
        "qzeros": torch.full((inputs // size, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.full((inputs // size, outputs), SPREAD / 5, dtype=torch.float16),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // size,
    }


def _fp8(outputs, inputs, size, device):
    codes = torch.randn(outputs, inputs, device=device).to(torch.float8_e4m3fn)
    if not size:
        return {"weight": codes, "weight_scale": torch.tensor(SPREAD)}
    blocks = -(-outputs // size), -(-inputs // size)
    return {"weight": codes, "weight_scale_inv": torch.full(blocks, SPREAD)}


def _packing(name, size):
    """A form's quantization_config, the maker of a module's tensors, and its group size."""
    return {
        "int4": ({"quant_method": "gptq", "bits": 4, "group_size": size}, _int4, size),
        "fp8": ({"quant_method": "fp8", "activation_scheme": "dynamic"}, _fp8, 0),
        "fp8_blocks": ({"quant_method": "fp8", "weight_block_size": [size, size]}, _fp8, size),
    }[name]


def _write_shards(folder, names, tensors_of):
    """Writes small files, so that the host never holds the whole model."""
    files = {}
    for first in range(0, len(names), SHARD_TENSORS):
        file = f"model-{first:05}.safetensors"
        tensors = {}
        for name in names[first : first + SHARD_TENSORS]:
            tensors |= tensors_of(name)
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_model(folder, scale, device, sees=False, packing=None):
    """Writes Qwen2, with its layers packed if asked, or if it `sees`, Qwen2.5-VL."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    config, model_class = text_config(scale), transformers.Qwen2ForCausalLM
    if sees:
        config, model_class = vision_config(scale), transformers.Qwen2_5_VLForConditionalGeneration
        size = {"shortest_edge": 56 * 56, "longest_edge": 2 * scale.large_picture[0] ** 2}
        transformers.Qwen2VLImageProcessorPil(size=size).save_pretrained(folder)
    shapes = _shapes(model_class, config)
    if packing:
        config.quantization_config, pack, group_size = _packing(packing, scale.group_size)

    def tensors_of(name):
        module, _, kind = name.rpartition(".")
        if packing and name.endswith("_proj.weight"):
            parts = pack(*shapes[name], group_size, device)
        else:
            is_gain = len(shapes[name]) == 1 and kind == "weight"
            parts = {kind: _random(shapes[name], scale, device).add_(is_gain)}
        return {f"{module}.{kind}": tensor for kind, tensor in parts.items()}

    _write_shards(folder, list(shapes), tensors_of)
    config.architectures = [model_class.__name__]
    config.save_pretrained(folder)
    _base_tokenizer().save_pretrained(folder)
    fill_vocabulary(folder, scale.decoder["vocab_size"])
    return folder


def write_adapter(folder, scale, device):
    """Writes an adapter for the text model."""
    shapes = _shapes(transformers.Qwen2ForCausalLM, text_config(scale))
    return write_lora(folder, shapes, scale.lora_rank, lambda s: _random(s, scale, device).cpu())


def write_lora(folder, shapes, rank, random_tensor):
    """Writes a LoRA adapter for every projection among a model's tensors, as PEFT does."""
    folder.mkdir()
    tensors = {}
    targets = set()
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = random_tensor((rank, shape[1]))
            tensors[f"{module}.lora_B.weight"] = random_tensor((shape[0], rank))
            targets.add(module.rpartition(".")[2])
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
