"""The embedders' and cross-encoders' arithmetic on each back end, and what they refuse."""

import functools
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from support import gpus, packing, retrieval, tiny
from support.hardware import ON_GPU
from support.retrieval import add_pooling, hidden_states, unit_length, update_json
from triptych.runners.backends.cpu.onednn import OneDnnKernels
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.errors import SetupError
from triptych.runners.layers import tower
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.lora import read_peft_adapter
from triptych.runners.models.pooling.units import make_text, pack_texts
from triptych.runners.models.registry import create_family, open_model

CLASSIFIER = "ForSequenceClassification"
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
WRITERS = {
    "bert": lambda folder: add_pooling(retrieval.write_encoder(folder, "Bert")),
    "roberta": lambda folder: add_pooling(
        retrieval.write_encoder(folder, "Roberta", "ForMaskedLM")
    ),
    "xlm-roberta": lambda folder: add_pooling(retrieval.write_encoder(folder, "XLMRoberta")),
    "mpnet": lambda folder: add_pooling(retrieval.write_encoder(folder, "MPNet")),
    "llama": lambda folder: add_pooling(tiny.write_text_model(folder)),
    "mistral": lambda folder: retrieval.write_decoder(folder, "Mistral", sliding_window=200),
    "qwen2": lambda folder: retrieval.write_decoder(folder, "Qwen2", rope_parameters=YARN),
    "qwen3": lambda folder: retrieval.write_decoder(folder, head_dim=20, dtype=torch.bfloat16),
    "reranker": lambda folder: retrieval.write_encoder(folder, "Bert", CLASSIFIER),
}
EMBEDDERS = [name for name in WRITERS if name != "reranker"]
# The longest reaches MPNet's last bucket, and one has RoBERTa's padding token, which is 1.
TEXTS = [np.random.default_rng(n).integers(2, 280, n).tolist() for n in (33, 1, 200, 16, 7)]
TEXTS[0][5] = 1


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: WRITERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def copied(written, tmp_path):
    return lambda name: shutil.copytree(written(name), tmp_path / name)


def runner_of(folder, kernels=None):
    return EncoderRunner(open_model(str(folder)), kernels or open_cpu_kernels(2, "float32"))


def encode(runner, texts=TEXTS, adapter=None, **options):
    """Encodes one batch, of two units."""
    made = [make_text(ids, **options) for ids in texts]
    units = [pack_texts(part) for part in (made[:1], made[1:]) if part]
    return torch.cat(runner.encode(units, adapter)).numpy()


def expected(folder, texts=TEXTS):
    last = "lasttoken" in (folder / "1_Pooling/config.json").read_text()
    rows = [states[-1] if last else states.mean(0) for states in hidden_states(folder, texts)]
    return unit_length(np.stack(rows))


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_are_transformers_whatever_their_batch(written, name):
    theirs, native = expected(written(name)), runner_of(written(name))
    assert np.allclose(together := encode(native), theirs, atol=2e-5)
    assert np.array_equal(together, np.concatenate([encode(native, [ids]) for ids in TEXTS]))
    assert np.allclose(encode(runner_of(written(name), EagerKernels(1))), theirs, atol=2e-5)


@pytest.mark.parametrize("name", ["mpnet", "qwen3"])
def test_lower_precisions(written, name):
    theirs = expected(written(name))
    for kernels in (OneDnnKernels(1), open_cpu_kernels(1, "bfloat16"), open_cpu_kernels(1, "int8")):
        assert (encode(runner_of(written(name), kernels)) * theirs).sum(1).min() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpnet", "qwen3", "reranker"])
def test_a_gpus_kernels(written, monkeypatch, name):
    from triptych.runners.backends.cuda import device
    from triptych.runners.backends.cuda.kernels import GpuKernels
    from triptych.runners.execution.cuda.encoder_runner import GpuEncoderRunner

    if not ON_GPU:
        gpus.stand_in(monkeypatch)
    monkeypatch.setattr(tower, "CHUNK_ROWS", 24)
    family, texts = open_model(str(written(name))), [TEXTS[0], TEXTS[4]]
    on_gpu = GpuEncoderRunner(family, GpuKernels(device.open_gpu(), "float32"))
    assert np.allclose(encode(on_gpu, texts), encode(runner_of(written(name)), texts), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 17, 34])
def test_chunks_bound_a_decoders_buffers_and_change_no_bit(written, monkeypatch, rows):
    whole = encode(runner_of(written("llama")))
    monkeypatch.setattr(tower, "CHUNK_ROWS", rows)
    assert np.array_equal(encode(runner := runner_of(written("llama"))), whole)
    assert len(runner._buffers["inner"]) == rows * tiny.DECODER["intermediate_size"]
    assert np.allclose(encode(runner_of(written("llama"), EagerKernels(1))), whole, atol=2e-5)


@pytest.mark.parametrize("form", packing.FORMS)
def test_packed_weights(tmp_path, form):
    source = add_pooling(tiny.write_text_model(tmp_path / "source", "Qwen3", intermediate_size=96))
    packed, plain = packing.write(source, tmp_path, form)
    assert np.allclose(encode(runner_of(packed)), expected(plain), atol=2e-5)


@pytest.mark.parametrize(("name", "target"), [("qwen3", "v_proj"), ("mpnet", "v")])
def test_an_adapter(written, copied, tmp_path, name, target):
    model = transformers.AutoModel.from_pretrained(written(name), dtype=torch.float32)
    config = peft.LoraConfig(r=4, target_modules=[target], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "lora")
    adapted.merge_and_unload().save_pretrained(merged := copied(name))
    runner, family = runner_of(written(name)), open_model(str(written(name)))
    adapter = runner.load_lora(
        read_peft_adapter(str(tmp_path / "lora"), family, 1 << 20)["encoder"]
    )
    assert np.allclose(encode(runner, adapter=adapter), expected(merged), atol=2e-5)


POOLINGS = {
    "cls_token": lambda rows: rows[3],
    "max_tokens": lambda rows: rows[3:].max(0),
    "mean_sqrt_len_tokens": lambda rows: rows[3:].sum(0) / 30**0.5,
    "weightedmean_tokens": lambda rows: np.average(rows[3:], 0, np.arange(4, 34)),
}


@pytest.mark.parametrize("flag", POOLINGS)
def test_poolings_that_leave_out_a_prompt(copied, flag):
    folder = add_pooling(copied("bert"), flag, normalize=False)
    theirs = POOLINGS[flag](*hidden_states(folder, TEXTS[:1]))
    assert np.allclose(encode(runner_of(folder), TEXTS[:1], unpooled=3), theirs, atol=1e-4)


@pytest.mark.parametrize("kind", ["Bert", "Roberta", "XLMRoberta", "MPNet"])
def test_a_cross_encoders_logits_are_transformers(tmp_path, kind):
    folder = retrieval.write_encoder(tmp_path, kind, CLASSIFIER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    theirs = [model(torch.tensor([ids])).logits[0].tolist() for ids in TEXTS]
    assert np.allclose(encode(runner_of(folder)), theirs, atol=2e-5)


SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"


def test_the_newest_place_of_the_activation_counts(copied):
    folder = copied("reranker")
    for name, changes, sigmoid in (
        ("config.json", {}, True),
        ("config.json", {"sbert_ce_default_activation_function": IDENTITY}, False),
        ("config.json", {"sentence_transformers": {"activation_fn": SIGMOID}}, True),
        ("config_sentence_transformers.json", {"activation_fn": IDENTITY}, False),
    ):
        update_json(folder, name, **changes)
        assert open_model(str(folder)).applies_sigmoid == sigmoid


def test_the_longest_text(copied):
    def longest(folder, name="config.json", **changes):
        update_json(folder, name, **changes)
        return open_model(str(folder)).texts.max_length

    assert [longest(copied(name)) for name in ("bert", "mpnet", "mistral")] == [202, 200, 200]
    assert longest(roberta := copied("roberta"), "tokenizer_config.json", model_max_length=99) == 99
    assert longest(roberta, "sentence_bert_config.json", max_seq_length=999) == 200
    assert longest(qwen := copied("qwen3"), sliding_window=64) == 2048
    kinds = ["full_attention", "sliding_attention"]
    assert longest(qwen, use_sliding_window=True, layer_types=kinds) == 64


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("qwen2", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own code is never run"),
        ("qwen3", "config.json", {"is_causal": False}, "is_causal: false"),
        ("llama", "config.json", {"use_bidirectional_attention": True}, "attends both ways"),
        ("llama", "config.json", {"model_type": "gemma3_text"}, "a gemma3_text embedder"),
        (
            "qwen3",
            "sentence_bert_config.json",
            {"config_args": {"is_causal": False}},
            "config_args",
        ),
        ("qwen3", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "as chat"),
        ("qwen3", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "prompt, 'x'"),
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "alibi positions"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "'cls and max'"),
        ("mpnet", "config.json", {"relative_attention_num_buckets": 16}, "must be 32"),
        ("reranker", "config.json", {"id2label": {"0": "a", "1": "b"}}, "classifier has 2"),
        ("reranker", "config.json", {"model_type": "gpt2"}, "a gpt2 cross-encoder"),
        ("reranker", "config.json", {"sbert_ce_default_activation_function": "a.Sigmoid"}, "'a.S"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(copied, name, file, changes, cause):
    update_json(folder := copied(name), file, **changes)
    with pytest.raises(SetupError, match=cause):
        open_model(str(folder))


def test_the_modules_decide_the_task(copied):
    folder = copied("qwen3")
    retrieval.write_modules(folder, ["Transformer", "Pooling", "Dense"])
    with pytest.raises(SetupError, match="has Transformer, Pooling, Dense"):
        open_model(str(folder))
    (folder / "modules.json").write_text(json.dumps([{"type": "own.Transformer"}]))
    with pytest.raises(SetupError, match=r"has own\.Transformer"):
        open_model(str(folder))
    (folder / "modules.json").write_text('["Transformer"]')
    with pytest.raises(SetupError, match="an object with a type"):
        open_model(str(folder))
    retrieval.write_modules(folder, ["Transformer", "LogitScore"])
    (folder / "model.safetensors").unlink()  # An embedder's weights have no head to generate with.
    assert open_model(str(folder)).tasks == ("generate",)


@pytest.mark.parametrize(
    ("name", "task"), [("mpnet", "embed"), ("reranker", "rerank"), ("qwen3", "generate")]
)
def test_a_config_alone_gives_the_task(written, tmp_path, name, task):
    shutil.copy(written(name) / "config.json", tmp_path)
    checkpoint, missing = Checkpoint(tmp_path), []
    checkpoint.report_missing = missing.append
    assert create_family(checkpoint).tasks == (task,)
    assert ("modules.json" in missing) == (task == "embed")
