"""lm-eval scores tasks through `local-completions` as through its transformers back end."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("The capital of France is", ["Paris", "a banana", "Zürich"]),
    ("Two plus two equals", ["four", "nine hundred", "blue"]),
    ("The sun rises in the", ["east", "refrigerator", "東"]),
    ("A week has seven", ["days", "legs", "oceans"]),
    ("Cows give us", ["milk", "electric guitars", "snow"]),
]


def evaluate(folder, model, arguments):
    rows = ({"text": text, "choices": choices, "answer": choices[0]} for text, choices in FACTS)
    (file := folder / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}}
    common |= {"test_split": "test", "doc_to_text": "text"}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices"}
    choose |= {"doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "answer"}
    write |= {"generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False}}
    write |= {"metric_list": [{"metric": "exact_match"}]}
    tasks, manager = [common | choose, common | write], TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate(
        model, arguments, tasks, task_manager=manager, batch_size=4, device="cpu"
    )["samples"]
    scores = [score for sample in samples["choose"] for score in sample["filtered_resps"]]
    return scores, [sample["filtered_resps"] for sample in samples["write"]]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return evaluate(
        tmp_path_factory.mktemp("facts"), "hf", {"pretrained": MODEL, "dtype": "float32"}
    )


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_scores_and_texts_are_the_same(url, tmp_path, expected, tokenizer):
    arguments = {
        "model": MODEL,
        "base_url": f"{url}/v1/completions",
        "tokenizer_backend": tokenizer,
    }
    scores, texts = evaluate(tmp_path, "local-completions", arguments)
    assert [x for x, _ in scores] == pytest.approx([x for x, _ in expected[0]], abs=2e-3)
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in expected[0]]
    assert texts == expected[1]
