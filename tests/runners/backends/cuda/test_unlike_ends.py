"""Hand-offs between a GPU's KV layout and a CPU's."""

import pytest

from support.cluster import local_cluster, question, tokens_of

GPU, TWO_RANKS = {"device": "gpu"}, {"tensor_parallel": 2}
SMALL = {"max_sequences": 2, "prefill_tokens": 24, "speculate": "off"}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("prefill", "decode"), [({}, GPU), (GPU, {}), (TWO_RANKS, GPU), (GPU, TWO_RANKS)], ids=str
)
def test_a_hand_off_gives_the_cpus_tokens(text_model, prefill, decode):
    request = question("A red rocket stands on its pad. " * 3, max_tokens=5)
    with local_cluster(text_model, pools={"lm": {}}, **SMALL) as cluster:
        expected = tokens_of(cluster.generate(request))
    pools = {"prefill": prefill, "decode": decode}
    with local_cluster(text_model, pools=pools, **SMALL) as cluster:
        assert tokens_of(cluster.generate(request)) == expected
        assert any(transfer.bytes for transfer in cluster.replica("decode").status().transfers)
