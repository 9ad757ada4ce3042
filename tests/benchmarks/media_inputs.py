"""The checkpoints and the files of the media benchmark. Every file that it makes is new."""

import io
import json
import os
import random

import av
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from benchmarks.plumbing import TOKENIZER, WORDS
from support.documents import data_url, pdf, text_at
from support.processes import ROOT
from support.tiny import to_bytes

PHOTO = ROOT / "services/bench/rocket.jpg"
TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
TOWER_SECONDS = 0.4
SLEEPING_TOWER = f"""
import sys, time

def sleep(self, units, adapter):
    import torch
    time.sleep({TOWER_SECONDS} * len(units))
    return [torch.zeros(unit.shape[1] * unit.shape[2] // 28**2, 32) for unit in units]

def patch(event, arguments):
    module = sys.modules.get("triptych.runners.execution.encoder_runner")
    if event == "import" and hasattr(module, "EncoderRunner"):
        module.EncoderRunner.run_tower = sleep

sys.addaudithook(patch)
"""


def with_sleeping_towers(folder):
    """Returns an environment in which every encoder's tower is replaced."""
    (folder / "sitecustomize.py").write_text(SLEEPING_TOWER)
    return os.environ | {"PYTHONPATH": f"{folder}:{os.environ.get('PYTHONPATH', '')}"}


def write_checkpoint(folder, wide):
    """The narrow one is a Qwen2.5-VL with its pictures' usual sizes. The wide one is a Qwen3-VL
    with the 8B model's width, so that a 720p picture's embedding has 58 MB in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=32768)
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    width = 4096 if wide else 32
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": 3 if wide else 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "initializer_range": 0.2,
        "max_position_embeddings": 32768,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5]},
    }
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": width}
    if wide:
        text["head_dim"] = 32
        text["rope_parameters"]["mrope_interleaved"] = True
        tower |= {"depth": 3, "deepstack_visual_indexes": [0, 1, 2], "patch_size": 16}
    else:
        tower |= {"depth": 1, "fullatt_block_indexes": [7], "patch_size": 14}
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()}
    kind = transformers.Qwen3VLConfig if wide else transformers.Qwen2_5_VLConfig
    config = kind(text_config=text, vision_config=tower, tie_word_embeddings=True, **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 56 * 56, "longest_edge": 1280 * 28 * 28}
    pictures = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=tower["patch_size"])
    pictures.save_pretrained(folder)
    return folder


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def part(kind, file, mime):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(file, mime)}}


def body(*parts, **options):
    message = {"role": "user", "content": [*parts, {"type": "text", "text": words(6)}]}
    fields = {"model": "media", "messages": [message], "max_tokens": 1, "temperature": 0}
    return json.dumps(fields | options).encode()


def noisy_pictures(count, size):
    """Grain gives a JPEG the size that a camera's has: 3 MB for 12 megapixels."""
    smooth = np.asarray(Image.open(PHOTO).resize(size), np.int16)
    grain = np.random.default_rng().integers(-9, 10, (size[1], size[0], 1), np.int16)
    pixels = np.clip(smooth + grain, 0, 255).astype(np.uint8)
    return (Image.fromarray(np.roll(pixels, 5 * n, axis=0)) for n in range(count))


def photographs(count, size):
    files = (to_bytes(picture, "JPEG", quality=88) for picture in noisy_pictures(count, size))
    return [part("image", file, "image/jpeg") for file in files]


def screenshot():
    screen = Image.new("RGB", (1920, 1080), "white")
    screen.paste(next(noisy_pictures(1, (600, 400))), (1280, 40))
    text = "\n".join(words(22) for _ in range(36))
    ImageDraw.Draw(screen).multiline_text((16, 16), text, "black", font_size=18, spacing=10)
    return part("image", to_bytes(screen, compress_level=3), "image/png")


def document(pages):
    """A4 pages of 50 lines of text."""
    lines = range(790, 90, -14)
    texts = ("".join(text_at(56, y, 11, words(15)) for y in lines) for _ in range(pages))
    return part("image", pdf(*texts, size=(595, 842)), "application/pdf")


def scan(pages):
    """A4 pages at 150 dpi, each of which is one JPEG."""
    first, *others = noisy_pictures(pages, (1240, 1754))
    file = to_bytes(first, "PDF", save_all=True, append_images=others, resolution=150)
    return part("image", file, "application/pdf")


def clips(count, seconds):
    """H.264 at 720p and 30 frames a second, with a key frame every two seconds."""
    parts = []
    for _ in range(count):
        still = np.roll(Image.open(PHOTO).resize((1280, 720)), random.randrange(720), axis=0)
        planes = av.VideoFrame.from_ndarray(still, "rgb24").to_ndarray(format="yuv420p")
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            options = {"preset": "veryfast", "g": "60"}
            stream = container.add_stream("libx264", 30, options, width=1280, height=720)
            for number in range(30 * seconds):
                moved = np.roll(planes, 3 * number, axis=1)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "yuv420p")))
            container.mux(stream.encode())
        parts.append(part("video", file.getvalue(), "video/mp4"))
    return parts
