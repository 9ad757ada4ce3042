"""Tiny CLIP and SigLIP checkpoints, and transformers' vectors for them."""

import string

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from support import tiny
from support.reference import resize_as_torchvision
from support.retrieval import unit_length, update_json, write_json

SIGLIP = "google/siglip-base-patch16-224"
SIDE = 24
CONTEXT = 40
TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
}
VISION = TOWER | {"image_size": SIDE, "patch_size": 4}
TEXT = TOWER | {"max_position_embeddings": CONTEXT}
SQUARE = {"size": {"height": SIDE, "width": SIDE}}
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = "▁" + string.printable[:94]


def write_clip(folder, end_token=513):
    """The processor's file is as OpenAI published it, with sizes that are plain numbers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *(f"{c}</w>" for c in alphabet), "<|startoftext|>", "<|endoftext|>"]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    transformers.CLIPTokenizer(vocab, [], model_max_length=CONTEXT).save_pretrained(folder)
    pictures = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 28, "crop_size": SIDE}
    write_json(folder, "preprocessor_config.json", pictures)
    ids = {"vocab_size": len(vocab), "bos_token_id": 512, "eos_token_id": end_token}
    config = transformers.CLIPConfig(
        text_config=TEXT | ids | {"hidden_size": 32}, vision_config=VISION, projection_dim=20
    )
    return tiny.save(transformers.CLIPModel, config, folder)


def write_siglip(folder):
    """Like the published one, its tokenizer.json has no normaliser for some punctuation."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", *BYTES)]
    backend = Tokenizer(models.Unigram([*pieces, *((c, -5.0) for c in LETTERS)], 2, True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B </s>", [("</s>", 1)]
    )
    special = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    words.save_pretrained(folder)
    update_json(folder, "tokenizer_config.json", tokenizer_class="SiglipTokenizer")
    transformers.SiglipImageProcessorPil(**SQUARE).save_pretrained(folder)
    return _write_siglip_weights(folder, "Siglip", VISION, len(words))


def write_siglip2(folder):
    transformers.SiglipImageProcessorPil(resample=2, **SQUARE).save_pretrained(folder)
    return _write_siglip_weights(folder, "Siglip", VISION, _write_gemma_tokenizer(folder))


def write_naflex(folder):
    transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=48).save_pretrained(folder)
    vision = TOWER | {"patch_size": 4, "num_patches": 25}
    return _write_siglip_weights(folder, "Siglip2", vision, _write_gemma_tokenizer(folder))


def _write_gemma_tokenizer(folder):
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *BYTES, *LETTERS]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    options = {"add_bos_token": False, "add_eos_token": True, "padding_side": "right"}
    transformers.GemmaTokenizer(vocab, [], **options).save_pretrained(folder)
    return len(vocab)


def _write_siglip_weights(folder, kind, vision, vocabulary):
    ids = {"vocab_size": vocabulary, "bos_token_id": None, "eos_token_id": 1}
    config = getattr(transformers, f"{kind}Config")(text_config=TEXT | ids, vision_config=vision)
    return tiny.save(getattr(transformers, f"{kind}Model"), config, folder)


WRITERS = {
    "clip": write_clip,
    "older clip": lambda folder: write_clip(folder, end_token=2),
    "siglip": write_siglip,
    "siglip2": write_siglip2,
    "naflex": write_naflex,
}


class DualReference:
    def __init__(self, folder):
        self.folder = folder
        self.model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
        kind = type(self.model).__name__.removesuffix("Model")
        self._pictures = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
        resize_as_torchvision(self._pictures)

    @torch.no_grad()
    def of_pictures(self, pictures, **options):
        inputs = self._pictures.preprocess(list(pictures), return_tensors="pt", **options)
        return unit_length(self.model.get_image_features(**inputs).pooler_output.numpy())

    @torch.no_grad()
    def of_ids(self, texts):
        outputs = (self.model.get_text_features(torch.tensor([ids])) for ids in texts)
        return unit_length(np.concatenate([output.pooler_output.numpy() for output in outputs]))

    def of_texts(self, texts):
        """Texts for the first SigLIP must be canonical, since its class needs SentencePiece."""
        words = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        length = self.model.config.text_config.max_position_embeddings
        padding = self.model.config.model_type != "clip" and "max_length"
        options = {"padding": padding, "truncation": True, "max_length": length}
        return self.of_ids(words(list(texts), **options).input_ids)
