"""vLLM's offline engine as a peer. This runs in vLLM's own environment, where it imports vLLM once
and then forks for each job. It reads a line of JSON for each, and answers with one."""

import contextlib
import itertools
import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import vllm
import vllm.v1.worker.cpu_worker
from vllm.forward_context import set_forward_context
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.breadth import workloads
from benchmarks.breadth.forking import run_forked

KV_BYTES = 1 << 30
CONTEXT_LENGTH = 4096  # A prompt with a picture must fit.


class TowerReachedError(Exception):
    """Ends a step at the tower, whose arguments it has."""


class Vllm(workloads.Engine):
    def __init__(self, job):
        self.label = f"vLLM {vllm.__version__} ({'compiled' if job.compiled else 'eager'})"
        self._job = job
        self._ids = map(str, itertools.count())
        options = {"runner": "generate" if job.generates else "pooling"}
        if job.task == "generate":
            config = job.config
            if "linear_key_head_dim" in config.get("text_config", config):
                raise workloads.UnsupportedError("its CPU build has delta layers only in bfloat16")
            if config["model_type"] == "mllama":
                raise workloads.UnsupportedError("it has dropped this architecture")
            media = ("image", "video", "audio")
            options["limit_mm_per_prompt"] = {kind: int(kind == job.medium) for kind in media}
            options["max_model_len"] = max(job.context_length, CONTEXT_LENGTH)
        self._llm = vllm.LLM(
            job.folder,
            dtype="float32",
            enforce_eager=not job.compiled,
            max_num_seqs=workloads.STREAMS,
            kv_cache_memory_bytes=KV_BYTES,
            skip_mm_profiling=True,
            enable_lora=job.has_adapter,
            **options,
        )
        assert torch.get_num_threads() == job.threads, "vLLM has another number of threads"

    def generate(self, prompts, sounds):
        job = self._job
        engine = self._llm.llm_engine
        adapter = LoRARequest("adapter", 1, job.adapter_folder) if job.has_adapter else None
        ids = [next(self._ids) for _ in prompts]
        for id_, prompt, sound in itertools.zip_longest(ids, prompts, sounds):
            request = {"prompt_token_ids": prompt}
            if sound is not None:
                heard = {"prompt": "", "multi_modal_data": {"audio": _audio(sound)}}
                request = {"encoder_prompt": heard, "decoder_prompt": request}
            engine.add_request(id_, request, self._sampling_params(), lora_request=adapter)
        try:
            while True:
                outputs = engine.step()
                assert engine.get_num_unfinished_requests() == len(ids), "a stream has ended"
                if len(outputs) == len(ids):
                    yield
        finally:
            engine.abort_request(ids)

    def _sampling_params(self):
        grammar = StructuredOutputsParams(json=workloads.SCHEMA) if self._job.has_grammar else None
        return vllm.SamplingParams(
            temperature=0,
            max_tokens=workloads.ANSWER_TOKENS,
            ignore_eos=True,
            detokenize=False,
            structured_outputs=grammar,
        )

    def tower(self, medium):
        """Takes the tower's arguments from a real request. The engine is of no use afterwards."""
        job = self._job
        engine = self._llm.llm_engine
        [model] = engine.apply_model(lambda model: model)
        data = {job.medium: medium if job.medium == "image" else _audio(medium)}
        stop = mock.patch.object(model, "embed_multimodal", side_effect=TowerReachedError)
        with stop as tower, contextlib.suppress(TowerReachedError):
            self._llm.generate({"prompt": job.marker, "multi_modal_data": data}, use_tqdm=False)

        @torch.inference_mode()
        def run():
            with set_forward_context(None, engine.vllm_config):
                model.embed_multimodal(**tower.call_args.kwargs)

        return run

    def encode(self, inputs):
        if self._job.task == "pictures":
            prompts = [{"prompt": "", "multi_modal_data": {"image": each}} for each in inputs]
        else:
            prompts = [{"prompt_token_ids": each} for each in inputs]
        task = "classify" if self._job.task == "rerank" else "embed"
        self._llm.encode(prompts, pooling_task=task, use_tqdm=False)


def _audio(samples):
    return samples.astype(np.float32) / 32768, workloads.SAMPLING_RATE


def main():
    # vLLM would import itself anew to inspect each model class, to keep clear of CUDA.
    registry._run_in_subprocess = lambda inspect: inspect()
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as answers:
        print("ready", file=answers)
        for line in sys.stdin:
            request = json.loads(line)
            work = partial(workloads.measure, Vllm, workloads.Job(**request["job"]))
            print(json.dumps(run_forked(work, Path(request["log"]))), file=answers)


if __name__ == "__main__":
    main()
