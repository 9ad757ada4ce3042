"""The guides, as printed. Those for a GPU and for Kubernetes are in tests/vllm and tests/deploy."""

import json
import tomllib

import pytest
import yaml

from support import retrieval, scripted_model, tiny
from support.chart import render, user_config
from support.documents import pdf, text_at
from support.guides import run_guide
from support.processes import MINILM, ROOT, SMOLVLM

DOCUMENTS = "docs/guides/documents.md"
SENTENCE = "The harbour handled more ships this year than in any year before."
NO_INSTALL = 'pip() { echo "pip $*"; }'


def write_report(folder):
    page = text_at(72, 700, 22, "Annual report", bold=True) + text_at(72, 660, 12, SENTENCE)
    folder.mkdir()
    (folder / "report.pdf").write_bytes(pdf(page, size=(612, 792)))


@pytest.mark.slow
def test_a_real_model_turns_a_folder_into_markdown(tmp_path):
    write_report(tmp_path / "papers")
    printed = run_guide(DOCUMENTS, tmp_path, stand_ins=NO_INSTALL, only="markdown")
    assert "pip install .[docling]" in printed
    assert '\ndocling = ["docling-core' in (ROOT / "pyproject.toml").read_text()
    assert json.loads(printed.splitlines()[-1])["status"] == "answered"
    assert f"# Annual report\n\n{SENTENCE}" in (tmp_path / "markdown/report.pdf.md").read_text()


@pytest.mark.slow
def test_documents_in_bulk(vision_model, tmp_path, monkeypatch):
    write_report(tmp_path / "papers")
    write_report(tmp_path / "invoices")
    monkeypatch.setattr(tiny, "SPECIAL", [*tiny.SPECIAL, "<doctag>"])
    doctags_model = tiny.write_vision_model(tmp_path / "doctags")
    models = {SMOLVLM: vision_model, "ibm-granite/granite-docling-258M": doctags_model}
    run_guide(DOCUMENTS, tmp_path, models, NO_INSTALL)
    assert "<!-- page 1" in (tmp_path / "markdown/report.pdf.md").read_text()
    [page] = json.loads((tmp_path / "fields/report.pdf.json").read_text())["pages"]
    assert list(page["data"]) == ["supplier", "paid"]


@pytest.mark.slow
def test_a_coding_agent(tmp_path):
    """tests/clients runs the real agents, with the guide's settings."""
    model = scripted_model.write(tmp_path / "scripted", [scripted_model.call("list_files")])
    agents = (
        'codex() { :; }; claude() { curl --fail "$ANTHROPIC_BASE_URL/v1/models/$ANTHROPIC_MODEL"; }'
    )
    printed = run_guide("docs/guides/coding-agent.md", tmp_path, {"Qwen/Qwen3-8B": model}, agents)
    assert '"type":"tool_use"' in printed
    assert '"max_model_len":32768' in printed
    assert "triptych_cached_tokens_total" in printed
    assert tomllib.loads((tmp_path / ".codex/config.toml").read_text())["model"] == "coder"


@pytest.mark.slow
def test_several_teams(vision_model, tmp_path):
    embedder = tmp_path / "embedder"
    retrieval.unigram_tokenizer().save_pretrained(embedder)
    retrieval.add_pooling(retrieval.write_encoder(embedder, "XLMRoberta", type_vocab_size=1))
    printed = run_guide("docs/guides/teams.md", tmp_path, {SMOLVLM: vision_model, MINILM: embedder})
    listed, _ = json.JSONDecoder().raw_decode(printed)
    assert [model["id"] for model in listed["data"]] == [SMOLVLM]
    assert "x-ratelimit-remaining-requests: 599" in printed
    assert 'tenant_requests_total{model="vision",outcome="ok",tenant="labs"} 1' in printed
    values = yaml.safe_load((tmp_path / "teams.yaml").read_text())
    assert user_config(render(values)["RayService"])["tenants"]["search"]["weight"] == 3


def test_troubleshooting(cluster, tmp_path):
    printed = run_guide("docs/guides/troubleshooting.md", tmp_path, cluster=cluster)
    assert "fallback" in printed
    assert "units encoded" in printed
