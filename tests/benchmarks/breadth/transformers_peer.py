"""transformers as a peer. Its forward pass is called directly, which is faster than `generate`."""

import inspect
from functools import partial

import numpy as np
import peft
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from benchmarks.breadth import workloads
from support.checkpoint_writer import model_class

AUTO_CLASSES = {
    "transcribe": transformers.AutoModelForSpeechSeq2Seq,
    "embed": transformers.AutoModel,
    "rerank": transformers.AutoModelForSequenceClassification,
    "pictures": transformers.AutoModel,
}


class Transformers(workloads.Engine):
    label = f"transformers {transformers.__version__}"

    def __init__(self, job):
        if job.has_grammar:
            raise workloads.UnsupportedError("it has no grammars")
        config = transformers.AutoConfig.from_pretrained(job.folder)
        if getattr(config, "quantization_config", None):
            raise workloads.UnsupportedError("with no further kernels, it can only unpack weights")
        torch.set_num_threads(job.threads)
        self._job = job
        self._model_type = config.model_type
        kind = AUTO_CLASSES.get(job.task) or model_class(config)
        self._model = kind.from_pretrained(job.folder, dtype=torch.float32)
        if job.has_adapter:
            self._model = peft.PeftModel.from_pretrained(self._model, job.adapter_folder).eval()
        if job.medium == "image" or job.task == "pictures":
            self._pictures = AutoImageProcessor.from_pretrained(job.folder, backend="pil")
        if job.medium == "audio" or job.task == "transcribe":
            self._sounds = transformers.AutoFeatureExtractor.from_pretrained(job.folder)
        if self._model_type == "mllama":
            self._tile = torch.randn(workloads.TILE_ROWS, config.text_config.hidden_size)

    def _features(self, sounds):
        samples = [sound.astype(np.float32) / 32768 for sound in sounds]
        return self._sounds(samples, sampling_rate=workloads.SAMPLING_RATE, return_tensors="pt")

    @torch.inference_mode()
    def generate(self, prompts, sounds):
        model = self._model
        tokens = torch.tensor(prompts)
        options = {"use_cache": True}
        first_options = {}
        if sounds:
            features = self._features(sounds)["input_features"]
            options["encoder_outputs"] = model.get_encoder()(features)
        elif (
            "logits_to_keep" in inspect.signature(model.forward).parameters or self._job.has_adapter
        ):
            options["logits_to_keep"] = 1
        if self._model_type == "mllama":
            first_options["cross_attention_states"] = self._tile.expand(len(prompts), -1, -1)
        while True:
            options["decoder_input_ids" if sounds else "input_ids"] = tokens
            output = model(**options, **first_options)
            tokens = output.logits[:, -1:].argmax(-1)
            options["past_key_values"] = output.past_key_values
            first_options = {}
            yield

    def tower(self, medium):
        body = self._model.model
        if self._job.medium == "image":
            inputs = self._pictures(images=[medium], return_tensors="pt")
        else:
            inputs = self._features([medium])
        if self._model_type == "mllama":
            run = partial(_project, _with_inputs(body.vision_model.forward, inputs), body)
        elif self._model_type == "qwen2_audio":
            run = partial(_project, partial(body.audio_tower, inputs["input_features"]), body)
        else:
            run = _with_inputs(getattr(body, f"get_{self._job.medium}_features"), inputs)
        return torch.inference_mode()(run)

    @torch.inference_mode()
    def encode(self, inputs):
        if self._job.task == "pictures":
            self._model.get_image_features(**self._pictures(images=inputs, return_tensors="pt"))
        elif self._job.task == "embed":
            self._model(torch.tensor(inputs), use_cache=False).last_hidden_state.mean(1)
        else:
            self._model(torch.tensor(inputs))


def _with_inputs(function, inputs):
    """Binds those of a processor's outputs that the function takes."""
    names = inspect.signature(function).parameters
    return partial(function, **{name: value for name, value in inputs.items() if name in names})


def _project(run_tower, body):
    body.multi_modal_projector(run_tower().last_hidden_state)
