"""Tiny embedders and rerankers that are language models, and their makers' methods on transformers.

Each has the config of the model that it was tuned from, shrunk. An input is a list of texts and
pictures.
"""

import json
import re
from dataclasses import replace

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import retrieval, tiny
from support.architectures import NATIVE, PIXELS, QWEN_IDS, QWEN_MARKER, TEXT
from support.checkpoint_writer import Architecture
from support.documents import data_url
from support.reference import resize_as_torchvision
from support.retrieval import unit_length, update_json, write_json

JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
)
ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
NO_THOUGHT = "<think>\n\n</think>\n\n"
REPRESENT = "Represent the user's input."
RETRIEVE = "Given a search query, retrieve relevant candidates that answer the query."
YES, NO = 130, 119
TOKENS = ("<|im_end|>", "<think>", "</think>")

PARTS = (
    "{% macro show(parts) %}{% for p in parts %}"
    "{{ p.text if p.type == 'text' else '" + QWEN_MARKER + "' }}{% endfor %}{% endmacro %}"
)
CHAT = PARTS + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else show(m.content) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _content(role, default="''"):
    messages = f"messages | selectattr('role', 'eq', '{role}')"
    return f"({messages} | map(attribute='content') | first | default({default}))"


# The first wants strings. The second wants lists of parts, but for its instruction.
TEXT_PAIR = (
    f"{JUDGE}{{{{ {_content('system', repr(RETRIEVE))} }}}}\n<Query>: {{{{ {_content('query')} }}}}"
    f"\n<Document>: {{{{ {_content('document')} }}}}{ANSWER}{NO_THOUGHT}\n"
)
VISION_PAIR = (
    f"{PARTS}{JUDGE}{{{{ {_content('system', repr(RETRIEVE))} }}}}"
    f"<Query>:{{{{ show({_content('query')}) }}}}\n"
    f"<Document>:{{{{ show({_content('document')}) }}}}{ANSWER}\n"
)

QWEN3 = Architecture(
    {"model_type": "qwen3", "tie_word_embeddings": True},
    TEXT | {"head_dim": 16},
    "Qwen--Qwen3-Embedding-0.6B",
    tokens=TOKENS,
)
_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2}
_TOWER |= {"out_hidden_size": 48, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
QWEN3_VL = Architecture(
    {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": {"head_dim": 128, "rope_scaling": _ROPE, "rope_theta": 5e6},
        "vision_config": {"patch_size": 16},
    },
    TEXT | {"num_hidden_layers": 3},
    "Qwen--Qwen3-VL-4B-Instruct",
    {"vision_config": _TOWER},
    QWEN_IDS,
    tokens=TOKENS,
    files={"preprocessor_config.json": PIXELS | {"patch_size": 16}},
)

_WINDOWED = {"intermediate_size": 40, "hidden_size": 32, "out_hidden_size": 256}
QWEN2_5_VL = replace(
    NATIVE["qwen2_vl"],
    traits=NATIVE["qwen2_vl"].traits | {"model_type": "qwen2_5_vl"},
    published="Qwen--Qwen2.5-VL-3B-Instruct",
    sizes={"vision_config": _WINDOWED | {"depth": 2, "num_heads": 2, "fullatt_block_indexes": [1]}},
)


def _write(architecture, folder, template):
    architecture.write(folder)
    (folder / "chat_template.jinja").write_text(template)
    saved = json.loads((folder / "tokenizer.json").read_text())
    for token in saved["added_tokens"]:  # As in Qwen's, these two are not special.
        token["special"] &= "think" not in token["content"]
    write_json(folder, "tokenizer.json", saved)
    update_json(folder, "tokenizer_config.json", extra_special_tokens=[])
    return folder


def add_logit_score(folder):
    retrieval.write_modules(folder, ["Transformer", "LogitScore"])
    write_json(folder, "1_LogitScore/config.json", {"true_token_id": YES, "false_token_id": NO})
    return folder


def write_reranker(folder):
    return add_logit_score(_write(QWEN3, folder, TEXT_PAIR))


def write_classifier(folder):
    """Qwen3-Reranker with the difference of two rows of its LM head, and only a chat's template."""
    _write(QWEN3, folder, CHAT)
    tensors = load_file(folder / "model.safetensors")
    words = tensors["model.embed_tokens.weight"].float()
    tensors["score.weight"] = (words[YES] - words[NO])[None]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    classifier = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "score"}}
    update_json(folder, "config.json", **classifier)
    return folder


def write_vision_reranker(folder):
    add_logit_score(_write(QWEN3_VL, folder, CHAT))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text(VISION_PAIR)
    return folder


def write_vision_embedder(folder):
    _write(QWEN3_VL, folder, CHAT)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 0)]
    )
    backend.save(str(folder / "tokenizer.json"))
    prompts = {"default": REPRESENT, "query": "Find it."}
    update_json(
        folder, "config_sentence_transformers.json", prompts=prompts, default_prompt_name="default"
    )
    options = {"chat_template": {"add_generation_prompt": True}}
    module = {"modality_config": {"message": {}}, "processing_kwargs": options}
    write_json(folder, "sentence_bert_config.json", module)
    retrieval.write_modules(folder, ["Transformer", "Pooling", "Normalize"])
    write_json(folder, "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
    return folder


def write_colqwen2(folder, backbone=NATIVE["qwen2_vl"]):
    """As published, the backbone's config is nested whole, and its tensors have their old names."""
    _write(replace(backbone, tokens=TOKENS), folder, CHAT)
    inner = json.loads((folder / "config.json").read_text())
    config = {"model_type": "colqwen2", "architectures": ["ColQwen2ForRetrieval"]}
    write_json(folder, "config.json", config | {"embedding_dim": 128, "vlm_config": inner})
    tensors = load_file(folder / "model.safetensors")
    tensors = {f"vlm.{name}": x for name, x in tensors.items() if name != "lm_head.weight"}
    assert "vlm.model.embed_tokens.weight" in tensors
    width = tensors["vlm.model.norm.weight"].shape[0]
    projection = torch.nn.Linear(width, 128).state_dict()
    tensors |= {f"embedding_proj_layer.{name}": x for name, x in projection.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class Maker:
    """Runs prompts through transformers in float32. `tokens` counts those that it has read."""

    def __init__(self, folder, kind):
        self.folder = folder
        # transformers 5 no longer reads the old names of a ColQwen2's decoder.
        renames = {r"^vlm\.model\.": "vlm.language_model."} if "ColQwen2" in kind else None
        self.model, report = getattr(transformers, kind).from_pretrained(
            folder, dtype=torch.float32, key_mapping=renames, output_loading_info=True
        )
        assert not report["missing_keys"]
        self.tokens = 0
        saved = json.loads(
            transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
        )
        self._added = {token["content"]: token["id"] for token in saved["added_tokens"]}
        self._plain = tokenizers.Tokenizer.from_str(json.dumps(saved | {"added_tokens": []}))
        if (folder / "preprocessor_config.json").exists():
            self.pictures = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
            resize_as_torchvision(self.pictures)

    def inputs(self, frame, *contents):
        """Puts each content in the place of a {} of the frame. Its texts spell no token."""
        images = [part for content in contents for part in content if not isinstance(part, str)]
        inputs = dict(self.pictures(images, return_tensors="pt")) if images else {}
        sizes = iter(inputs["image_grid_thw"].prod(1) // 4 if images else ())

        def write(part):
            if isinstance(part, str):
                return part.replace("<", "\0")
            return QWEN_MARKER.replace("<|image_pad|>", "<|image_pad|>" * next(sizes))

        text = frame.format(*("".join(map(write, content)) for content in contents))
        ids = []
        for run in re.split(f"({'|'.join(map(re.escape, self._added))})", text):
            plain = self._plain.encode(run.replace("\0", "<"), add_special_tokens=False).ids
            ids += [self._added[run]] if run in self._added else plain
        self.tokens += len(ids)
        inputs["input_ids"] = torch.tensor([ids])
        if images:
            inputs["mm_token_type_ids"] = (
                inputs["input_ids"] == self._added["<|image_pad|>"]
            ).int()
        return inputs

    @torch.no_grad()
    def relevance(self, query, document, instruction=RETRIEVE):
        """The probability of "yes" against "no"."""
        frame = JUDGE + "{}<Query>:{}\n<Document>:{}" + ANSWER
        if self.model.config.model_type == "qwen3":
            frame = JUDGE + "{}\n<Query>: {}\n<Document>: {}" + ANSWER + NO_THOUGHT
        logits = self.model(**self.inputs(frame, [instruction], query, document)).logits
        if logits.shape[-1] == 1:
            return logits.sigmoid().item()
        return logits[0, -1, [NO, YES]].softmax(0)[1].item()

    @torch.no_grad()
    def vector(self, content, instruction=REPRESENT):
        frame = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}" + ANSWER + "<|endoftext|>"
        states = self.model(**self.inputs(frame, [instruction], content)).last_hidden_state
        return unit_length(states[0, -1].numpy())

    @torch.no_grad()
    def token_vectors(self, given):
        """The vectors of a query or a page, by ColQwen2Processor's own prompts.

        As in training and in transformers 4, a page has M-RoPE positions and a query ends with its
        padding. transformers 5 leaves the positions to its caller, and appends a line break.
        """
        words = transformers.AutoTokenizer.from_pretrained(self.folder)
        processor = transformers.ColQwen2Processor(self.pictures, words)
        if isinstance(given, str):
            frame = processor.query_prefix + "{}" + processor.query_augmentation_token * 10
            return self.model(**self.inputs(frame, [given])).embeddings[0].numpy()
        inputs = self.inputs(processor.visual_prompt_prefix.replace(QWEN_MARKER, "{}"), [given])
        assert inputs["input_ids"].equal(processor(images=[given])["input_ids"])
        positions, _ = self.model.vlm.get_rope_index(
            inputs["input_ids"],
            mm_token_type_ids=inputs.pop("mm_token_type_ids"),
            image_grid_thw=inputs["image_grid_thw"],
        )
        inputs["pixel_values"] = inputs["pixel_values"][None]
        return self.model(**inputs, position_ids=positions).embeddings[0].numpy()


def max_sim(query, document):
    return float(np.max(query @ document.T, axis=1).sum())


def picture_url(image):
    return data_url(tiny.to_bytes(image), "image/png")
