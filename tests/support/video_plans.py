"""Writes video_plans.json: what transformers' video processors make of some videos.

They need torchvision and num2words, so run this in an environment that has those too:
    PYTHONPATH=tests python -m support.video_plans
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import transformers
from transformers.video_utils import VideoMetadata

from support.families import FAMILIES
from support.processes import ROOT, SMOLVLM_VIDEO

PLANS = ROOT / "tests/runners/models/video_plans.json"
# Width, height, frames and frames a second.
VIDEOS = [(64, 48, 8, 4), (20, 90, 31, 10), (200, 120, 100, 30), (7, 5, 24, 6), (33, 40, 175, 25)]


def brief(text):
    """With each run of a special token as a count."""
    return re.sub(r"(<[^<>]+>)\1+", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)


def plans(processor, videos, marker, **options):
    for width, height, frames, rate in videos:
        metadata = VideoMetadata(total_num_frames=frames, fps=rate, duration=frames / rate)
        out = processor(
            text=[marker],
            videos=[np.zeros((frames, height, width, 3), np.uint8)],
            video_metadata=[metadata],
            do_sample_frames=True,
            **options,
        )
        yield {
            "video": [width, height, frames, rate],
            "frames": [
                int(index) for index in processor.video_processor.sample_frames(metadata, **options)
            ],
            "text": brief(processor.tokenizer.decode(out["input_ids"][0])),
            "seconds_a_unit": float(out.get("second_per_grid_ts", [0])[0]),
        }


def main():
    smolvlm = transformers.AutoProcessor.from_pretrained(SMOLVLM_VIDEO)
    found = {"smolvlm": list(plans(smolvlm, [*VIDEOS[:3], (9, 9, 170, 2)], "<video>"))}
    for name, kind, video in (
        ("qwen2_5_vl", "Qwen2_5_VL", "Qwen2VL"),
        ("qwen3_vl", "Qwen3VL", "Qwen3VL"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            FAMILIES[name](Path(folder))
            processor = getattr(transformers, f"{kind}Processor")(
                transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
                transformers.AutoTokenizer.from_pretrained(folder),
                getattr(transformers, f"{video}VideoProcessor").from_pretrained(folder),
            )
        found[name] = list(plans(processor, VIDEOS, "<|video_pad|>", fps=2))
    lines = [json.dumps({"family": name} | plan) for name, own in found.items() for plan in own]
    PLANS.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
