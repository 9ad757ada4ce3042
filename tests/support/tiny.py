"""Tiny random-weight checkpoints, written by transformers' own classes.

Their weights are large enough that an answer changes with any token or pixel of its prompt.
"""

import io
import wave

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions

CORPUS = ["User: Describe this picture in detail.\n\nAssistant: What is in it? A red rocket."] * 3
SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<end_of_utterance>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
    *(f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)),
]
TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
VISION_TEMPLATE = TEXT_TEMPLATE.replace(
    "{{ m.content | trim }}",
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}",
)
TILE, UNIT_TOKENS = 48, 36
DECODER = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.25,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
BLOCK_MB = 2 * 2 * 2 * 16 * 16 * 4 / 2**20


def tokenizer(template=TEXT_TEMPLATE, added=(), special=()):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_tokens(list(added))
    backend.add_special_tokens(list(special))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=SPECIAL[1],
        eos_token=SPECIAL[2],
        pad_token=SPECIAL[0],
        chat_template=template,
    )


def save(model_class, config, folder, dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    model = model_class(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("gate") or (parameter.ndim > 1 and not parameter.any()):
                parameter += torch.randn_like(parameter) * 0.3 + (
                    0.6 if parameter.numel() == 1 else 0
                )
            if parameter.ndim == 1:  # Gains of one and biases of zero would hide mistakes.
                parameter += torch.randn_like(parameter) * 0.1
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def write_text_model(folder, kind="Llama", dtype=torch.float32, shard="1GB", words=None, **changes):
    words = words or tokenizer()
    words.save_pretrained(folder)
    config = getattr(transformers, f"{kind}Config")(vocab_size=len(words), **DECODER | changes)
    model_class = getattr(transformers, f"{kind}ForCausalLM")
    return save(model_class, config, folder, dtype, max_shard_size=shard)


def write_vision_model(folder, kind="Idefics3", seed=0):
    words = tokenizer()
    pictures = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * TILE}, max_image_size={"longest_edge": TILE}
    )
    transformers.Idefics3Processor(
        pictures, words, image_seq_len=UNIT_TOKENS, chat_template=VISION_TEMPLATE
    ).save_pretrained(folder)
    config = getattr(transformers, f"{kind}Config")(
        text_config={"model_type": "llama", "vocab_size": len(words), **DECODER},
        vision_config={
            "hidden_size": 40,
            "intermediate_size": 72,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": TILE,
            "patch_size": 4,
        },
        scale_factor=2,
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=0,
        initializer_range=0.25,
    )
    return save(getattr(transformers, f"{kind}ForConditionalGeneration"), config, folder, seed=seed)


def write_bert(folder):
    """Has the files that an encoder reads, but no tokenizer."""
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, vocab_size=50)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (folder / "modules.json").write_text('[{"type": "Transformer"}, {"type": "Pooling"}]')
    return save(transformers.BertModel, config, folder)


def write_whisper(folder):
    """Has the files that runners read, but no tokenizer."""
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 40}
    both = {f"{part}_{key}": sizes[key] for part in ("encoder", "decoder") for key in sizes}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(d_model=24, vocab_size=50, **both, **ids)
    save(transformers.WhisperForConditionalGeneration, config, folder)
    (folder / "generation_config.json").write_text('{"no_timestamps_token_id": 2}')
    return folder


def picture(seed, width=100, height=60):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def sound(seed, seconds):
    """Noise whose loudness swells, at 16 kHz."""
    rng, times = np.random.default_rng(seed), np.arange(int(16_000 * seconds)) / 16_000
    return (rng.normal(0, 3000, len(times)) * np.sin(times * rng.uniform(5, 20))).astype("<i2")


def to_wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def plan(processor, image, low=False):
    return processor.plan(
        MediaMetadata(Modality.IMAGE, *image.size), ProcessingOptions(low_detail=low)
    )


def units(processor, image, low=False):
    return list(processor.split_into_units([np.array(image)], plan(processor, image, low)))


def to_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
