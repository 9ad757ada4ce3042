from support.processes import ROOT
from triptych.protos.v1.admin_pb2 import EncoderLoad, GatewayLoad, LmLoad, ReplicaStatus, StoreLoad
from triptych.services.runtime.load import set_gauges, set_load


def gauges_of(*loads):
    status = ReplicaStatus()
    set_load(status, loads)
    received = ReplicaStatus.FromString(status.SerializeToString())
    set_gauges(received)
    return dict(received.gauges)


def test_a_replica_has_the_gauges_of_its_own_services_even_when_they_are_zero():
    assert gauges_of() == {}
    assert gauges_of(StoreLoad()) == {"entries": 0, "bytes": 0, "evictions": 0}
    assert gauges_of(GatewayLoad(ready=True))["ready"] == 1
    assert "busy_seconds" not in gauges_of(GatewayLoad())


def test_an_encoder_and_an_lm_in_one_replica_add_their_busy_times():
    encoder = EncoderLoad(busy_seconds=1.5, units_pending=3, threads=2)
    lm = LmLoad(busy_seconds=2, kv_blocks=64, threads=2)
    expected = {"busy_seconds": 3.5, "units_pending": 3, "kv_blocks": 64, "threads": 2}
    assert gauges_of(encoder, lm).items() >= expected.items()


def test_every_gauge_is_documented():
    manual = (ROOT / "docs/reference/observability.md").read_text()
    gauges = gauges_of(GatewayLoad(), EncoderLoad(), LmLoad(), StoreLoad())
    assert [name for name in gauges if f"`{name}`" not in manual] == []
