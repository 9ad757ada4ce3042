"""The larger embedders, on real weights and tokenizers."""

import numpy as np
import pytest
import transformers

from support.cluster import local_cluster
from support.retrieval import add_pooling, hidden_states, unit_length
from triptych import Client
from triptych.runners.loading.checkpoint import Checkpoint

pytestmark = pytest.mark.slow

TEXTS = ["A cat.", " Les œufs  🚀 和\n", "Вечером идёт дождь.", "So many words. " * 150]


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("sentence-transformers/all-mpnet-base-v2", 384),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128),
        ("FacebookAI/roberta-base", 512),
        ("FacebookAI/xlm-roberta-base", 512),
    ],
)
def test_embeddings_are_transformers(tmp_path, name, length):
    for path in Checkpoint.open(name).folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    if not (tmp_path / "modules.json").exists():
        add_pooling(tmp_path)
    with local_cluster(tmp_path) as cluster, Client(cluster.address) as client:
        ours = client.embed(TEXTS, truncate=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXTS, truncation=True, max_length=length).input_ids
    theirs = np.stack([rows.mean(0) for rows in hidden_states(name, ids)])
    assert np.allclose(unit_length(ours), unit_length(theirs), atol=1e-5)
