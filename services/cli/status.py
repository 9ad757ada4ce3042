"""`triptych status`"""

import time
from typing import Annotated

import typer
from google.protobuf.json_format import MessageToJson
from rich.console import Console
from rich.table import Table

from triptych.protos.v1.admin_pb2 import ClusterStatus, ModelStatus, ReplicaStatus, SloStatus
from triptych.services.cli.connection import Address, cluster_status
from triptych.services.client.clients import LOCAL_GATEWAY
from triptych.services.config.topology import Role
from triptych.services.runtime.load import Load

SHOWN_CHANGES = 5


def status(
    address: Address = LOCAL_GATEWAY,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List a running cluster's replicas."""
    cluster = cluster_status(address)
    if as_json:
        text = MessageToJson(
            cluster, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        print(text)
    else:
        _show_status(cluster)


def _show_status(cluster: ClusterStatus) -> None:
    table = Table("replica", "state", "device", "node", "pid", "load", box=None, pad_edge=False)
    for r in cluster.replicas:
        device = f"{r.device} ({r.kernels})" if r.kernels else r.device
        table.add_row(r.id or r.address, r.state, device, r.node, str(r.pid or ""), _load(r))
    console = Console(markup=False, highlight=False)
    # A gateway of an earlier release lists no models.
    lone = ModelStatus(name=cluster.model, tier=cluster.tier, ready=cluster.ready)
    for model in cluster.models or [lone]:
        state = "ready" if model.ready else "not ready"
        console.print(f"{model.name}: {'; '.join(filter(None, [state, model.message]))}")
        if model.tier:
            console.print(f"It runs in the {model.tier} tier.")
        if model.HasField("slo"):
            console.print(_attainment(model.slo))
    console.print(table)
    for r in cluster.replicas:
        for t in r.transfers:
            what = f"{t.bytes / 1e6:,.1f} MB of {'KV' if t.payload == 'kv' else 'embeddings'}"
            rate = t.bytes / 1e9 / max(t.seconds, 1e-9)
            console.print(f"{r.id} has read {what} by {t.transport}, at {rate:.2f} GB/s")
    for pool in cluster.pools:
        if pool.autoscaling or pool.message or pool.ready != pool.target:
            notes = ["scaling with its load" * pool.autoscaling, pool.message]
            size = f"{pool.name}: {pool.ready} of {pool.target} ready"
            console.print("; ".join(filter(None, [size, *notes])))
    for change in cluster.changes[:SHOWN_CHANGES]:
        when = time.strftime("%b %d %H:%M:%S", time.localtime(change.time))
        console.print(f"{when} {change.pool} {change.before} -> {change.after}: {change.reason}")


def _attainment(slo: SloStatus) -> str:
    limits = {"to the first token": slo.ttft_seconds, "a token": slo.token_seconds}
    goal = " and ".join(f"{seconds:g} s {what}" for what, seconds in limits.items() if seconds)
    kept = (
        f"{slo.met / slo.requests:.0%} of the last {slo.requests} kept it"
        if slo.requests
        else "none came lately"
    )
    return f"Its SLO is {goal} for {slo.attainment * 100:g}% of requests; {kept}."


def _load(replica: ReplicaStatus) -> str:
    load = Load.of(replica)
    figures = {
        f"{load.requests_running} running": replica.role == Role.GATEWAY or "lm" in replica.parts,
        f"KV {load.kv_blocks_used}/{load.kv_blocks}": "lm" in replica.parts,
        f"{load.units_encoded} units done": "encoder" in replica.parts,
        f"{load.entries} entries": replica.role == Role.STORE,
    }
    return ", ".join(text for text, applies in figures.items() if applies and replica.gauges)
