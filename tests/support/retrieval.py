"""Tiny embedders and cross-encoders, with the files that sentence-transformers saves."""

import json
import string

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors

from support import tiny

ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 202,
    "initializer_range": 0.25,
}
PROMPTS = {"query": "Instruct: find it\nQuery:", "document": ""}


def write_json(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(value))


def update_json(folder, name, **changes):
    saved = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    write_json(folder, name, saved | changes)


def write_modules(folder, kinds):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{k}",
        }
        for index, (k, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder, "modules.json", modules)


def add_pooling(folder, flag="mean_tokens", normalize=True, **options):
    write_modules(folder, ["Transformer", "Pooling", "Normalize"][: 2 + normalize])
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    pooling = {"word_embedding_dimension": width, f"pooling_mode_{flag}": True}
    write_json(folder, "1_Pooling/config.json", pooling | options)
    return folder


def unigram_tokenizer():
    """Like XLM-R's, it has its special tokens among its pieces, with the best of scores."""
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    letters = "▁" + string.printable[:94] + "".join(map(chr, range(0x410, 0x4B0)))
    vocab = [*special, *((letter, -5.0) for letter in letters), ("<mask>", 0.0)]
    return transformers.XLMRobertaTokenizer(vocab=vocab)


def write_encoder(folder, kind, head="Model", **changes):
    """`kind` is Bert, Roberta, XLMRoberta or MPNet, and `head` is the rest of a class's name."""
    sizes = ENCODER | {"vocab_size": 300, "num_labels": 1} | changes
    config = getattr(transformers, f"{kind}Config")(**sizes)
    return tiny.save(getattr(transformers, f"{kind}{head}"), config, folder)


def write_decoder(folder, kind="Qwen3", **changes):
    """As in Qwen3-Embedding, the config names a causal LM, the tensors are those of its body with
    no prefix, and the tokenizer has a chat template and appends a token that is not its eos."""
    words = tiny.tokenizer()
    words.backend_tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=False),
            processors.TemplateProcessing(
                "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 0)]
            ),
        ]
    )
    tiny.write_text_model(folder, kind, words=words, **changes)
    tensors = load_file(folder / "model.safetensors")
    body = {name[6:]: x for name, x in tensors.items() if name.startswith("model.")}
    save_file(body, folder / "model.safetensors", {"format": "pt"})
    write_json(folder, "config_sentence_transformers.json", {"prompts": PROMPTS})
    return add_pooling(folder, "lasttoken")


@torch.no_grad()
def hidden_states(folder, texts):
    """Returns transformers' last hidden states for each list of token ids."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    return [model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in texts]


@torch.no_grad()
def pair_logits(folder, query, documents, **options):
    """Returns transformers' logit for each document, and the number of tokens that it read."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    options = {"truncation": "longest_first", "return_tensors": "pt"} | options
    pairs = [tokenizer([query], [document], **options) for document in documents]
    logits = np.array([model(**pair).logits.item() for pair in pairs])
    return logits, sum(pair["input_ids"].numel() for pair in pairs)


def unit_length(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def scores_of(response):
    """Puts a RerankResponse's scores back in the documents' order."""
    return [r.relevance_score for r in sorted(response.results, key=lambda r: r.index)]
