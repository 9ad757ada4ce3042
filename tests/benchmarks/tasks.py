"""Speech and video on Ray beside transformers, in float32, turn by turn. Every input is new."""

import time

import numpy as np
import torch
import transformers

from support.processes import SMOLVLM_VIDEO, WHISPER, served
from support.recordings import RATE, clip, recording, spoken
from support.reference import Reference
from support.tiny import picture
from triptych import Client, video
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.models.registry import open_model

SENTENCE = "On day {} the weather will be cold, with rain in the north of the country."
FRAMES, TOKENS = 8, 32


def compare(name, rounds, make, ours, theirs):
    """The first round warms both up."""
    times = {ours: [], theirs: []}
    for given in map(make, range(rounds + 1)):
        for run, own in times.items():
            started = time.perf_counter()
            run(given)
            own.append(time.perf_counter() - started)
    first, second = (np.median(own[1:]) for own in times.values())
    print(
        f"{name}: triptych {first:.2f} s, transformers {second:.2f} s, {second / first:.2f}x",
        flush=True,
    )


def speech():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)

    def theirs(samples):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        features = extract(samples / 32768, sampling_rate=RATE, return_tensors="pt", **whole)
        model.generate(**features, return_timestamps=True, language="en")

    with served(WHISPER) as cluster, Client(cluster.address) as client:
        for count in (5, 15):

            def make(round_, count=count):
                return spoken(*(SENTENCE.format(round_ + count + n) for n in range(count)))

            def ours(samples):
                client.transcribe(recording(samples), timestamps=True, language="en")

            compare(f"{len(make(0)) / RATE:.0f} s of speech", 5, make, ours, theirs)


def frames():
    reference = Reference(SMOLVLM_VIDEO)
    plan = open_model(SMOLVLM_VIDEO).processor.plan(
        MediaMetadata(Modality.VIDEO, 320, 240, FRAMES, FRAMES), ProcessingOptions()
    )
    text = f"<|im_start|>User: {plan.text}What happens?<end_of_utterance>\nAssistant:"

    def make(round_):
        return [picture(round_ * FRAMES + n, 320, 240) for n in range(FRAMES)]

    def theirs(pictures):
        inputs = reference.inputs([("user", pictures)], low=True)
        ids = reference.tokenizer(text, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            reference.greedy_from(
                {"input_ids": ids, "pixel_values": inputs["pixel_values"]},
                TOKENS,
                min_new_tokens=TOKENS,
            )

    with served(SMOLVLM_VIDEO) as cluster, Client(cluster.address) as client:

        def ours(pictures):
            options = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
            client.generate([video(clip(pictures, rate=1)), "What happens?"], **options)

        compare(f"{FRAMES} frames and {TOKENS} tokens", 1, make, ours, theirs)


if __name__ == "__main__":
    speech()
    frames()
