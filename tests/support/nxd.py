"""A double of NxD Inference 0.9. It computes with transformers, and enforces the SDK's rules.

A comment names the file in `neuronx_distributed_inference` that each rule comes from.
"""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from support.reference import Reference
from triptych.runners.backends.neuron.support import MODELS

PACKAGE = "neuronx_distributed_inference"


class Config:
    def __init__(self, text, vision=None, *, load_config):
        self.neuron_config, self.has_vision = text, vision is not None

    @staticmethod
    def get_neuron_config_cls():
        return SimpleNamespace


class Model:
    """A slot is a list with a row for each position, where the device would have its KV."""

    def __init__(self, path, config):
        self._path, self._config, self._slots = path, config.neuron_config, {}
        self._sampling = getattr(self._config, "on_device_sampling_config", None)

    @staticmethod
    def get_config_cls():
        return Config

    def compile(self, folder):
        self.log.append("compile")
        Path(folder + "model.pt").write_text(repr(self._config))  # models/application_base.py

    def load(self, folder):
        assert Path(folder + "model.pt").read_text() == repr(self._config)
        self._model = Reference(self._path).model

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
        # modules/kvcache/kv_cache_manager.py: seq_ids index the cache's batch.
        assert len(set(slots)) == rows and all(0 <= slot < config.batch_size for slot in slots)
        # models/model_base.py, _is_prefill: one position of 0 makes the whole call a prefill.
        if position_ids.min() == 0:
            # models/model_base.py, preprocess_inputs: a single column would count as decoding.
            assert rows <= config.ctx_batch_size and width > 1
            logits = [
                self._prefill(input_ids[0], attention_mask[0], position_ids[0], slots[0], more)
            ]
        else:
            # models/model_wrapper.py: decoding is compiled for one column and a full batch.
            assert (rows, width) == (config.tkg_batch_size, 1)
            assert attention_mask.sum(1).equal(position_ids[:, 0].long())
            columns = zip(slots, input_ids, position_ids[:, 0].tolist(), strict=True)
            logits = [self._decode(row, *column, more) for row, column in enumerate(columns)]
        return self._output(torch.stack(logits), sampling_params)

    def _prefill(self, ids, mask, positions, slot, more):
        # models/model_wrapper.py pads to the first bucket that fits.
        bucket = next(size for size in self._config.context_encoding_buckets if size >= len(ids))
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
            assert 1 <= top_k <= self._sampling.global_topk and 0 < top_p <= 1 and temperature > 0
            top = row.topk(int(top_k))
            weights = (top.values / temperature).softmax(0)
            tokens.append(
                top.indices[(weights * (weights.cumsum(0) - weights < top_p)).multinomial(1)]
            )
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

    def prompt_rows(self, ids, slot, more):
        # models/llama4/utils/encoder_utils.py: embeddings are scattered to int32 positions of shape
        # [batch, bucket, 1], which are padded with the bucket's last.
        places, bucket = more["vision_mask"], len(ids)
        assert (places.shape, places.dtype) == ((1, bucket, 1), torch.int32)
        # models/qwen3_vl/modeling_qwen3_vl_text.py scatters each level in the same way.
        given = torch.cat([more["vision_embeddings"][None], more["deepstack_vision_embeds"]])
        assert given.shape[1:3] == (1, self._config.seq_len)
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

    def prompt_rows(self, ids, slot, more):
        # models/mllama/utils.py: one picture, padded to the most tiles; and the form for none.
        tower = self._model.config.vision_config
        metadata = [more[name].tolist()[0] for name in self.NAMES]
        assert more["pixel_values"].shape == (1, 1, tower.max_num_tiles, 3, *[tower.image_size] * 2)
        assert metadata[3] or metadata == [[[1, 1]], [[0, -1]], [0], 0]
        self._slots[slot, "picture"] = more["pixel_values"], metadata
        return ids.tolist()

    def token_row(self, token, row, slot, more):
        assert "pixel_values" not in more
        metadata = [more[name].tolist()[row] for name in self.NAMES]
        self._slots[slot, "picture"] = self._slots[slot, "picture"][0], metadata
        return int(token)

    def logits(self, rows, slot):
        pixels, ([ratio], [[start, _]], [chunks], has_image) = self._slots[slot, "picture"]
        if not has_image:
            return super().logits(rows, slot)
        ratios = [list(r) for r in self._model.config.vision_config.supported_aspect_ratios]
        tiles = (torch.arange(pixels.shape[2]) < chunks).long()
        return self._model(
            torch.tensor([rows]),
            pixel_values=pixels,
            aspect_ratio_ids=torch.tensor([[ratios.index(ratio) + 1]]),
            aspect_ratio_mask=tiles[None, None],
            cross_attention_mask=(torch.arange(len(rows)) >= start)[None, :, None, None] * tiles,
        ).logits[0, -1]


def install(monkeypatch):
    """Returns a log of compilations, traces, prefills by bucket, and sampling on the device."""

    def trace(module, example):
        log.append("trace")
        return torch.jit.trace(module, example)

    monkeypatch.setattr(Model, "log", log := [], raising=False)
    modules = {
        "neuronxcc": {"__version__": "2"},
        "torch_neuronx": {"trace": trace},
        f"{PACKAGE}._version": {"__version__": "0.9.0"},
        f"{PACKAGE}.models.config": {"OnDeviceSamplingConfig": SimpleNamespace},
        f"{PACKAGE}.models.image_to_text_model_base": {"NeuronBaseForImageToText": ImageToText},
        f"{PACKAGE}.utils.hf_adapter": {"load_pretrained_config": str},
    }
    for kind, name in MODELS.items():
        model = {"qwen3_vl": Qwen3Vl, "mllama": Mllama}.get(kind, Model)
        modules[f"{PACKAGE}.models.{kind}.modeling_{kind}"] = {name: model}
    for name, content in modules.items():
        vars(module := ModuleType(name)).update(content)
        monkeypatch.setitem(sys.modules, name, module)
    return log
