"""A double of NxD Inference 0.9. It computes with transformers, and enforces the SDK's rules.

Where the SDK would answer wrongly without a word, it refuses. A comment names the file in
`neuronx_distributed_inference` that each rule comes from. nxd_source.py runs the SDK itself.
"""

import copy
import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from support.reference import Reference

PACKAGE = "neuronx_distributed_inference"


@dataclass
class NeuronConfig:
    """models/config.py. It only logs a keyword that it does not know."""

    tp_degree: int
    torch_dtype: torch.dtype
    enable_bucketing: bool
    batch_size: int
    ctx_batch_size: int
    seq_len: int
    buckets: list
    tkg_batch_size: int = 0
    max_context_length: int = 0
    is_continuous_batching: bool = False
    context_encoding_buckets: list = ()
    token_generation_buckets: list = ()
    on_device_sampling_config: object = None
    output_logits: bool = False
    fused_qkv: bool = False
    cast_type: str = "config"
    scratchpad_page_size: int | None = None

    def __post_init__(self):
        assert max(self.context_encoding_buckets, default=0) <= self.max_context_length
        assert max([*self.token_generation_buckets, self.max_context_length]) <= self.seq_len
        if isinstance(sampling := self.on_device_sampling_config, dict):
            self.on_device_sampling_config = SimpleNamespace(**sampling)


def load_pretrained_config(path):
    """utils/hf_adapter.py reads with transformers 4, to which rope_parameters means nothing."""

    def load_config(config):
        defaults = {"rope_theta": 1e4, "rope_scaling": None, "sliding_window": None}
        saved = json.loads(Path(path, "config.json").read_text())
        vars(config).update(defaults | {"tie_word_embeddings": False} | saved)
        if "text_config" in saved:
            config.text_config = SimpleNamespace(**defaults | saved["text_config"])

    return load_config


class Config:
    def __init__(self, text, vision=None, *, load_config):
        self.neuron_config, self.vision_neuron_config = text, vision
        load_config(self)

    @staticmethod
    def get_neuron_config_cls():
        return NeuronConfig


class Model:
    """A slot is a list with a row for each position, where the device would have its KV."""

    IGNORED_KEYS = ()  # Of the decoder's config, in the class's own file.

    def __init__(self, path, config):
        self._path, self._whole, self._config, self._slots = path, config, config.neuron_config, {}
        self._sampling = self._config.on_device_sampling_config
        # modules/kvcache/kv_cache_manager.py: only then does a prefill write to its seq_id's slot.
        assert self._config.is_continuous_batching and self._config.ctx_batch_size == 1

    @staticmethod
    def get_config_cls():
        return Config

    def compile(self, folder):
        # neuronx_distributed's trace/model_builder.py empties this folder, whoever is using it.
        assert os.environ.get("BASE_COMPILE_WORK_DIR", "").startswith(folder), "a shared folder"
        self.log.append("compile")
        Path(folder + "model.pt").write_text(repr(self._config))  # models/application_base.py

    def load(self, folder):
        assert Path(folder + "model.pt").read_text() == repr(self._config)
        self._model = Reference(self._path).model
        self._check_decoder_keys(self._model.config.get_text_config())
        if self._whole.tie_word_embeddings:  # models/application_base.py, get_state_dict
            self.update_state_dict_for_tied_weights(
                weights := {"embed_tokens.weight": torch.eye(2)}
            )
            assert weights["lm_head.weight"].equal(torch.eye(2))
        is_tied = self._model.lm_head.weight is self._model.get_input_embeddings().weight
        assert self._whole.tie_word_embeddings == is_tied

    @staticmethod
    def update_state_dict_for_tied_weights(weights):
        weights["lm_head.weight"] = weights["embed_tokens.weight"]

    def _check_decoder_keys(self, true):
        told = vars(getattr(self._whole, "text_config", self._whole))
        told = {key: value for key, value in told.items() if key not in self.IGNORED_KEYS}
        rope = {"rope_type": "default", **(told.get("rope_scaling") or {})}
        rope["rope_theta"] = told["rope_theta"]
        assert true.rope_parameters.items() <= rope.items(), "the wrong RoPE"
        share = true.hidden_size // true.num_attention_heads
        assert told.get("head_dim", share) == getattr(true, "head_dim", share), "the wrong head_dim"
        if window := told.get("sliding_window"):
            # modules/attention/utils.py, get_last_kv_window: it gathers so many of a bucket's keys.
            assert window - 1 <= self._config.buckets[0], "a bucket is shorter than the window"
        elif window := getattr(true, "sliding_window", None):
            assert self._config.seq_len <= window, "the window is ignored"

    @torch.no_grad()
    def forward(
        self,
        *,
        input_ids,
        attention_mask,
        position_ids,
        seq_ids,
        sampling_params,
        inputs_embeds=None,
        **more,
    ):
        # models/image_to_text_model_base.py: inputs_embeds is accepted, and never used.
        config, (rows, width), slots = self._config, input_ids.shape, seq_ids.tolist()
        assert position_ids.shape == (rows, width) and sampling_params.shape == (rows, 3)
        # models/model_wrapper.py narrows int64, and the compiled model takes no other type.
        integers = input_ids, attention_mask, position_ids, seq_ids
        assert {x.dtype for x in integers} <= {torch.int32, torch.int64}
        assert sampling_params.dtype == torch.float32
        assert all(x.is_contiguous() for x in (*integers, *more.values()))
        # modules/kvcache/kv_cache_manager.py: seq_ids index the cache's batch.
        assert len(set(slots)) == rows and all(0 <= slot < config.batch_size for slot in slots)
        # models/model_base.py, _is_prefill: one position of 0 makes the whole call a prefill.
        if position_ids.min() == 0:
            # models/model_base.py, _is_context_encoding: a single column would count as decoding.
            assert rows <= config.ctx_batch_size and width > 1
            logits = [
                self._prefill(input_ids[0], attention_mask[0], position_ids[0], slots[0], more)
            ]
        else:
            # models/model_wrapper.py: decoding is compiled for one column and a full batch.
            assert (rows, width) == (config.tkg_batch_size, 1)
            # modules/kvcache/kv_cache_manager.py: a full batch's row is its slot, whatever its id.
            assert slots == list(range(rows))
            assert attention_mask.shape[1] <= config.token_generation_buckets[-1]
            assert attention_mask.sum(1).equal(position_ids[:, 0].long())
            columns = zip(slots, input_ids, position_ids[:, 0].tolist(), strict=True)
            logits = [self._decode(row, *column, more) for row, column in enumerate(columns)]
        return self._output(torch.stack(logits), sampling_params)

    def _prefill(self, ids, mask, positions, slot, more):
        # models/model_wrapper.py, _get_seq_bucket: only the largest bucket is ever filled.
        *smaller, largest = self._config.context_encoding_buckets
        bucket = next((size for size in smaller if size > len(ids)), largest)
        assert len(ids) <= bucket
        length = int(positions.max()) + 1  # models/model_base.py takes the logits there.
        assert mask.sum() == length and positions[:length].tolist() == list(range(length))
        self.log.append(bucket)
        padded = torch.nn.functional.pad(ids, (0, bucket - len(ids))).long()
        self._slots[slot] = self.prompt_rows(padded, slot, more)[:length]
        return self.logits(self._slots[slot], slot)

    def _decode(self, row, slot, token, position, more):
        assert position < self._config.seq_len
        if position > len(rows := self._slots.get(slot, [])):  # It reads KV that nobody wrote.
            return torch.zeros(self._model.lm_head.out_features)
        rows[position : position + 1] = [self.token_row(token.long(), row, slot, more)]
        return self.logits(rows[: position + 1], slot)

    def _output(self, logits, settings):
        if not self._sampling:  # models/model_base.py, _construct_output
            return SimpleNamespace(tokens=logits[:, None], logits=logits[:, None])
        tokens = []
        for row, (top_k, top_p, temperature) in zip(logits, settings.tolist(), strict=True):
            # modules/generation/sampling.py: a top_k under 1 samples uniformly. There is no seed.
            assert 1 <= top_k <= self._sampling.global_topk and temperature > 0
            top = row.topk(int(top_k))
            assert top_p == 1, "it would drop the token that crosses top_p"
            assert math.exp(-3000 / temperature) < 1e-9, "tokens past top_k would be sampled"
            tokens.append(top.indices[(top.values / temperature).softmax(0).multinomial(1)])
            self.log.extend(["sampled"] * (top_k > 1))
        given = logits[:, None] if self._config.output_logits else None
        return SimpleNamespace(tokens=torch.cat(tokens).int(), logits=given)

    def prompt_rows(self, ids, slot, more):
        assert not more
        return ids.tolist()

    def token_row(self, token, row, slot, more):
        return int(token)

    def logits(self, rows, slot):
        return self._model(torch.tensor([rows])).logits[0, -1]


class ImageToText(Model):
    """Qwen3-VL. A row is its embedding, what each level adds, and its three positions."""

    def load(self, folder):
        # models/qwen3_vl/modeling_qwen3_vl_vision.py converts the tower's weights only to Wqkv.
        if not (tower := self._whole.vision_neuron_config).fused_qkv:
            raise KeyError("blocks.0.attn.qkv_proj.q_proj.weight")
        assert tower.seq_len // 4 <= self._config.max_context_length  # modeling_qwen3_vl.py
        # models/model_wrapper.py, load_module: the default casts buffers, and inv_freq is one.
        assert self._config.cast_type == "as-declared", "rounded RoPE frequencies"
        super().load(folder)

    @staticmethod
    def update_state_dict_for_tied_weights(weights):
        raise NotImplementedError("State-dict update not implemented")  # application_base.py

    def _output(self, logits, settings):
        # models/model_wrapper.py, _forward: this class's wrapper keeps only the first output.
        if self._sampling and self._config.output_logits:
            raise IndexError("index 1 is out of bounds for dimension 0 with size 1")
        return super()._output(logits, settings)

    def prompt_rows(self, ids, slot, more):
        # models/llama4/utils/encoder_utils.py: embeddings are scattered to int32 positions of shape
        # [batch, bucket, 1], which are padded with the bucket's last.
        places, bucket = more["vision_mask"], len(ids)
        assert (places.shape, places.dtype) == ((1, bucket, 1), torch.int32)
        # models/qwen3_vl/modeling_qwen3_vl_text.py scatters each level in the same way.
        given = torch.cat([more["vision_embeddings"][None], more["deepstack_vision_embeds"]])
        assert given.shape[1:3] == (1, self._config.seq_len)
        assert given.dtype == self._config.torch_dtype
        assert more["rotary_position_ids"].shape[:2] == (3, 1)
        levels = torch.zeros(len(given), bucket, given.shape[3])
        levels[0] = self._model.get_input_embeddings()(ids)
        levels[:, places.flatten().long()] = given[:, 0, :bucket]
        return list(zip(levels.unbind(1), more["rotary_position_ids"][:, 0].T, strict=False))

    def token_row(self, token, row, slot, more):
        assert not more["vision_embeddings"].numel() and not more["vision_mask"].numel()
        levels = torch.zeros_like(self._slots[slot][0][0])
        levels[0] = self._model.get_input_embeddings()(token)
        return levels, more["rotary_position_ids"][:, row, 0]

    def logits(self, rows, slot):
        levels, positions = (torch.stack(part, 1) for part in zip(*rows, strict=True))
        hidden = self._model.model.language_model(
            inputs_embeds=levels[:1],
            position_ids=positions[:, None].long(),
            visual_pos_masks=torch.ones(1, len(rows), dtype=torch.bool),
            deepstack_visual_embeds=list(levels[1:]),
        )
        return self._model.lm_head(hidden.last_hidden_state[0, -1])


class Qwen3Vl(ImageToText):
    def forward(self, **_):
        raise AssertionError("models/qwen3_vl/modeling_qwen3_vl.py: this forward takes pixels")


class Mllama(Model):
    NAMES = ("aspect_ratios", "vision_mask", "num_chunks", "has_image")
    NO_PICTURE = ([[1, 1]], [[0, -1]], [0], 0)

    def load(self, folder):
        super().load(folder)
        # models/mllama/modeling_mllama.py: it returns one output, and compiles for these pages.
        assert not self._config.output_logits and self._config.scratchpad_page_size == 1024
        # models/mllama/hf_state_dict_conversion.py and modeling_mllama_vision.py assume these.
        text, tower = self._model.config.text_config, self._model.config.vision_config
        every = math.ceil(text.num_hidden_layers / len(text.cross_attention_layers))
        assert text.cross_attention_layers == list(range(every - 2, text.num_hidden_layers, every))
        assert tower.intermediate_size == 4 * tower.hidden_size

    def prompt_rows(self, ids, slot, more):
        # models/mllama/utils.py: the form for no picture, padded to the most tiles.
        tower = self._model.config.vision_config
        assert more["pixel_values"].shape == (1, 1, tower.max_num_tiles, 3, *[tower.image_size] * 2)
        assert more["pixel_values"].dtype == self._config.torch_dtype
        assert tuple(more[name].tolist()[0] for name in self.NAMES) == self.NO_PICTURE
        return ids.tolist()

    def token_row(self, token, row, slot, more):
        assert "pixel_values" not in more
        assert tuple(more[name].tolist()[row] for name in self.NAMES) == self.NO_PICTURE
        return int(token)


class Mistral(Model):
    IGNORED_KEYS = ("head_dim", "rope_scaling")


class Qwen2(Model):
    IGNORED_KEYS = ("head_dim", "rope_scaling", "sliding_window")


class Qwen3(Model):
    IGNORED_KEYS = ("rope_scaling", "sliding_window")


CLASSES = {
    "llama": {"NeuronLlamaForCausalLM": Model},
    "mistral": {"NeuronMistralForCausalLM": Mistral},
    "qwen2": {"NeuronQwen2ForCausalLM": Qwen2},
    "qwen3": {"NeuronQwen3ForCausalLM": Qwen3},
    "qwen3_vl": {"NeuronQwen3VLForCausalLM": Qwen3Vl},
    "mllama": {"NeuronMllamaForCausalLM": Mllama},
}


def install(monkeypatch, version="0.9.0", platform="trn2"):
    """Returns a log of compilations, traces, prefills by bucket, and sampling on the device."""

    def trace(module, example):
        log.append("trace")
        # torch-neuronx moves the module to XLA, so no tensor in it may be tied to the CPU.
        assert copy.deepcopy(module).to("meta")(example.to("meta")).is_meta
        return torch.jit.trace(module, example)

    monkeypatch.setattr(Model, "log", log := [], raising=False)
    monkeypatch.setenv("BASE_COMPILE_WORK_DIR", "/tmp/nxd_model/")  # The SDK's default.
    modules = {
        "neuronxcc": {"__version__": "2"},
        "torch_neuronx": {"trace": trace},
        "torch_neuronx.utils": {"get_platform_target": lambda: platform},
        f"{PACKAGE}._version": {"__version__": version},
        f"{PACKAGE}.models.config": {"OnDeviceSamplingConfig": SimpleNamespace},
        f"{PACKAGE}.models.image_to_text_model_base": {"NeuronBaseForImageToText": ImageToText},
        f"{PACKAGE}.utils.hf_adapter": {"load_pretrained_config": load_pretrained_config},
    }
    modules |= {f"{PACKAGE}.models.{kind}.modeling_{kind}": own for kind, own in CLASSES.items()}
    for name, content in modules.items():
        vars(module := ModuleType(name)).update(content)
        monkeypatch.setitem(sys.modules, name, module)
    return log
