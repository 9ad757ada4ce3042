"""Quantises a checkpoint's decoder as GPTQ or FP8 files store it."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

LINEAR = re.compile(r"(?<!encoder)\.layers\.\d+\.(self_attn|mlp).*_proj\.weight$")
GROUP, BLOCK = 16, (8, 16)
GPTQ = {"quant_method": "gptq", "group_size": GROUP}
FORMS = {
    "int4": GPTQ | {"bits": 4},
    "int4 reordered": GPTQ | {"bits": 4, "desc_act": True, "checkpoint_format": "gptq_v2"},
    "int8": GPTQ | {"bits": 8, "group_size": -1},
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK},
}


def _words(values, bits):
    """Packs along the first axis."""
    rows = values.long().unflatten(0, (-1, 32 // bits))
    return (rows << torch.arange(0, 32, bits)[:, None]).sum(1).int()


def _gptq(weight, form):
    (outputs, inputs), bits = weight.shape, form["bits"]
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = order if form.get("desc_act") else torch.arange(inputs)
    groups = groups // (form["group_size"] if form["group_size"] > 0 else inputs)
    peaks = [weight[:, groups == group].abs().amax(1) for group in groups.unique()]
    scales = (torch.stack(peaks) / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 2, (len(scales), outputs))
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    tensors = {
        "qweight": _words(values, bits),
        "qzeros": _words((zeros - int("checkpoint_format" not in form)).T, bits).T,
        "scales": scales,
        "g_idx": groups.int(),
    }
    return tensors, ((values - zeros[groups]) * scales[groups]).T


def _fp8(weight, form):
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0]
    spread = torch.kron(peaks / 448, torch.ones(BLOCK))[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": peaks / 448}, values.float() * spread


def write(source, folder, name):
    """Returns the packed checkpoint, and a plain one with the same values."""
    torch.manual_seed(0)
    form, packed, plain = FORMS[name], {}, load_file(source / "model.safetensors")
    for key, weight in dict(plain).items():
        tensors = {key.rpartition(".")[2]: weight}
        if LINEAR.search(key) and (name == "fp8" or not any(n % 8 for n in weight.shape)):
            tensors, plain[key] = (_fp8 if name == "fp8" else _gptq)(weight, form)
        packed |= {f"{key.rpartition('.')[0]}.{kind}": x for kind, x in tensors.items()}
    folders = [shutil.copytree(source, folder / kind) for kind in ("packed", "plain")]
    for target, tensors in zip(folders, (packed, plain), strict=True):
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, target / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": form}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders
