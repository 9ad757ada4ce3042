"""A checkpoint, pools and requests for each kind of model that Neuron serves."""

import json
from functools import partial

import transformers

from support import families, tiny
from support.cluster import local_cluster, question, tokens_of
from triptych.protos.v1 import inference_pb2 as api

NEURON, SMALL = {"device": "neuron"}, {"max_sequences": 3, "context_length": 400}
WINDOW = 140
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_type": "default", "rope_theta": 300.0}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def _rewrite(folder, change):
    config = transformers.AutoConfig.from_pretrained(folder)
    change(config)
    return tiny.save(getattr(transformers, config.architectures[0]), config, folder)


def _tied_qwen3_vl(folder):
    """The 2B and 4B models have no head of their own."""
    return _rewrite(families.qwen3_vl(folder), lambda c: setattr(c, "tie_word_embeddings", True))


def _mllama(folder):
    """The SDK assumes the published spacing of cross-attention, and width of the tower's MLP."""

    def change(config):
        config.text_config.num_hidden_layers = 6
        config.vision_config.intermediate_size = 4 * config.vision_config.hidden_size

    return _rewrite(families.mllama(folder), change)


def _text(kind, rope, **changes):
    return partial(tiny.write_text_model, kind=kind, rope_parameters=rope, **changes)


# A case's checkpoint and its pools.
CASES = {
    "llama": (_text("Llama", LLAMA3, tie_word_embeddings=True), {"lm": NEURON}),
    "mistral": (_text("Mistral", YARN, head_dim=16, sliding_window=WINDOW), {"lm": NEURON}),
    "qwen2": (_text("Qwen2", THETA), {"lm": NEURON}),
    "qwen3": (_text("Qwen3", THETA, head_dim=16), {"lm": NEURON}),
    "qwen3_vl": (_tied_qwen3_vl, {"encoder": {}, "lm": NEURON}),
    "mllama": (_mllama, {"lm": NEURON | {"with_encoder": True}}),
    "idefics3": (families.FAMILIES["idefics3"], {"encoder": NEURON, "lm": {}}),
    "llava_next": (families.FAMILIES["llava_next"], {"encoder": NEURON, "lm": {}}),
}
TEXT_ONLY = list(CASES)[:4]


def write(name, folder):
    CASES[name][0](folder)
    # transformers 4 cannot read these two keys as transformers 5 writes them.
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    config.pop("extra_special_tokens", None)
    path.write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def of_length(tokens, **options):
    sampling = question(**options).sampling
    return api.GenerateRequest(prompt={"token_ids": range(50, 50 + tokens)}, sampling=sampling)


def requests_for(name):
    """More requests than slots, on both sides of a bucket's edge."""
    requests = [of_length(n, max_tokens=3 + n % 3) for n in (2, 127, 128)]
    if name in (*TEXT_ONLY, "mllama"):
        return [*requests, of_length(9, temperature=1, top_k=5, seed=1, max_tokens=4)]
    for seed, size in enumerate([(20, 55), (30, 9), (40, 22)]):
        requests.append(question("See", tiny.picture(seed, *size), "What?", max_tokens=4 + seed))
    return requests


def answers(folder, pools, requests):
    with local_cluster(folder, pools=pools, **SMALL) as cluster:
        return list(map(tokens_of, cluster.together(requests)))
