"""Quantises a checkpoint's decoder as each maker's files store it.

compressed-tensors' forms are written, and widened again, by that library itself.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

LINEAR = re.compile(
    r"(?<!encoder)\.layers\.\d+\.(self_attn|linear_attn|mlp|feed_forward).*_proj(_qkv|_z)?\.weight$|\.w\d\.weight$"
)
GROUP, BLOCK = 16, (8, 16)
GPTQ = {"quant_method": "gptq", "group_size": GROUP}
DYNAMIC = {
    "lm_head": {},
    r"-:.*\.0\.self_attn\.k_proj": {},
    r"+:.*\.0\.mlp\.gate_proj": {"bits": 8},
    r".*\.1\.self_attn\.v_proj": {"group_size": 8},
    r"+:.*\.1\.self_attn\.q_proj": {"desc_act": True},
    r"-:.*\.experts\.1\.up_proj": {},
}


def _compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"} | weights}
    config = {"format": f"{form}-quantized", "config_groups": {"0": group}, "ignore": ["lm_head"]}
    return config | {"quant_method": "compressed-tensors", "quantization_status": "compressed"}


W4 = {"num_bits": 4, "strategy": "group", "group_size": 8}
FORMS = {
    "int4": GPTQ | {"bits": 4},
    "int4 reordered": GPTQ | {"bits": 4, "desc_act": True, "checkpoint_format": "gptq_v2"},
    "int8": GPTQ | {"bits": 8, "group_size": -1},
    "dynamic": GPTQ | {"bits": 4, "dynamic": DYNAMIC},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 8, "version": "gemm"},
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK},
    "fp8 tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "modelopt": {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
    "w4a16": _compressed("pack", **W4, actorder="weight"),
    "w4a16 asymmetric": _compressed("pack", **W4, symmetric=False),
    "w4a16 reordered": _compressed("pack", **W4, symmetric=False, actorder="group"),
    "w8a16": _compressed("pack", strategy="channel", symmetric=False),
    "w8a16 tensor": _compressed("pack", strategy="tensor", symmetric=False),
    "w8a8": _compressed("int", strategy="channel"),
    "w8a8 asymmetric": _compressed("int", strategy="channel", symmetric=False),
    "float tensor": _compressed("float", type="float", strategy="tensor"),
    "float channel": _compressed("float", type="float", strategy="channel"),
    "float block": _compressed("float", type="float", strategy="block", block_structure=BLOCK),
}
LAYOUTS = ["int4 reordered", "awq", "fp8", "w4a16 reordered", "w8a8"]  # One of each set of tensors.


def _words(values, bits):
    """Packs along the first axis."""
    rows = values.long().unflatten(0, (-1, 32 // bits))
    return (rows << torch.arange(0, 32, bits)[:, None]).sum(1).int()


def _order(inputs):
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))


def _integers(weight, form):
    """Returns values as [inputs, outputs], scales and zeros by group, groups, and the result."""
    (outputs, inputs), bits = weight.shape, form["bits"]
    groups = _order(inputs) if form.get("desc_act") else torch.arange(inputs)
    groups = groups // (form["group_size"] if form["group_size"] > 0 else inputs)
    peaks = [weight[:, groups == group].abs().amax(1) for group in groups.unique()]
    scales = (torch.stack(peaks) / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 2, (len(scales), outputs))
    zeros[0, 0] = 0  # GPTQ's first format borrows from the next value to store this one.
    if form.get("sym"):
        zeros.fill_(2 ** (bits - 1))
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return values, scales, zeros, groups, ((values - zeros[groups]) * scales[groups]).T


def _gptq(weight, form):
    (values, scales, zeros, groups, result), bits = _integers(weight, form), form["bits"]
    tensors = {
        "qweight": _words(values, bits),
        "qzeros": _words((zeros - int("checkpoint_format" not in form)).T, bits).T,
        "scales": scales,
        "g_idx": groups.int(),
    }
    return tensors, result


def _awq(weight, form):
    def words(x):  # A word's even outputs come before its odd ones.
        return _words(x.unflatten(1, (-1, 4, 2)).mT.flatten(1).T, 4).T

    values, scales, zeros, _, result = _integers(weight, form)
    return {"qweight": words(values), "qzeros": words(zeros), "scales": scales}, result


def _peaks(weight, block):
    return torch.nn.functional.max_pool2d(weight[None], tuple(block), ceil_mode=True)[0]


def _fp8(weight, form):
    block = form.get("weight_block_size", weight.shape)
    scales = _peaks(weight.abs(), block) / 448
    spread = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    if "weight_block_size" in form:
        return {"weight": values, "weight_scale_inv": scales}, values.float() * spread
    tensors = {"weight": values, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.1)}
    return tensors, values.float() * spread


def _compressed_tensors(weight, form):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized import helpers
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    group = form["config_groups"]["0"]
    scheme = QuantizationScheme(**group | {"weights": group["weights"] | {"actorder": None}})
    args, inputs = scheme.weights, weight.shape[1]
    row = 1, args.group_size or inputs
    block = {"tensor": weight.shape, "block": BLOCK}.get(args.strategy, row)
    ranges = -_peaks(-weight, block), _peaks(weight, block)
    ranges = [x.flatten() for x in ranges] if args.strategy == "tensor" else ranges
    scale, zero = calculate_qparams(*ranges, args)
    compressor = BaseCompressor.get_value_from_registry(form["format"])
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    tensors = compressor.compress(state, scheme)
    result = compressor.decompress(tensors, scheme)["weight"]
    if group["weights"].get("actorder") != "group":
        return tensors, result
    # The library no longer writes this form, in which a group's inputs lie anywhere.
    order, values = (
        _order(inputs),
        helpers.unpack_from_int32(tensors["weight_packed"], 4, weight.shape),
    )
    tensors["weight_packed"] = helpers.pack_to_int32(values[:, order], 4)
    return tensors | {"weight_g_idx": (order // args.group_size).int()}, result[:, order]


def _form_of(module, form):
    for pattern, changes in form.get("dynamic", {}).items():
        if re.match(re.sub(r"^[-+]:", "", pattern), module):
            return None if pattern.startswith("-:") else form | changes
    return form


def quantizer(form):
    """Returns the function that turns a weight and a form into tensors, and their plain values."""
    makers = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
    return makers.get(form.get("quant_method"), _fp8)


def write(source, folder, name):
    """Returns the packed checkpoint, and a plain one with the same values."""
    torch.manual_seed(0)
    form, packed, plain = FORMS[name], {}, load_file(source / "model.safetensors")
    quantise = quantizer(form)
    for key, weight in dict(plain).items():
        module, _, kind = key.rpartition(".")
        tensors, fits = {kind: weight}, quantise is _fp8 or not any(n % 8 for n in weight.shape)
        if LINEAR.search(key) and fits and (own := _form_of(module, form)):
            tensors, plain[key] = quantise(weight, own)
        packed |= {f"{module}.{kind}": x for kind, x in tensors.items()}
    folders = [shutil.copytree(source, folder / kind) for kind in ("packed", "plain")]
    for target, tensors in zip(folders, (packed, plain), strict=True):
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, target / "model.safetensors", {"format": "pt"})
    if name == "modelopt":
        (folders[0] / "hf_quant_config.json").write_text(json.dumps(form))
    else:
        config = json.loads((source / "config.json").read_text()) | {"quantization_config": form}
        (folders[0] / "config.json").write_text(json.dumps(config))
    return folders
