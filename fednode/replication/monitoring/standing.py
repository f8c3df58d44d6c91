"""How each replica stands, as one of them has heard."""

from __future__ import annotations

from fednode.partition.auth.caller import READER, Caller
from fednode.replication.handling import DISAGREES, OK, REBUILDING, UNREACHABLE
from fednode.replication.replica import OpenReplica
from fednode.tlog.checkpoint import Checkpoint
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire


def own_status(replica: OpenReplica) -> api.StatusResponse:
    status = replica.api.status(Caller(READER), api.StatusRequest())
    status.replicas.extend(standings(replica))
    return status


def standings(replica: OpenReplica) -> list[api.ReplicaStatus]:
    said = {**replica.siblings.progress, replica.name: replica.progress()}
    rows = []
    for name in (one.name for one in replica.coordinator.partition.entry.replicas):
        progress = said.get(name)
        if not isinstance(progress, wire.ProgressResponse):
            rows.append(api.ReplicaStatus(name=name, state=UNREACHABLE, detail=str(progress or "")))
            continue
        row = api.ReplicaStatus(name=name, state=OK, height=progress.height, size=progress.size)
        if progress.is_rebuilding:
            row.state = REBUILDING
        elif disagrees(replica, progress):
            row.state, row.detail = DISAGREES, f"its log is not that of {replica.name}"
        elif name == replica.name:
            row.detail = replica.executor.problem or (
                replica.engine.problem if replica.engine else ""
            )
        elif progress.software != replica.software:
            row.detail = f"it runs {progress.software:.100}, and {replica.name} {replica.software}"
        rows.append(row)
    return rows


def disagrees(replica: OpenReplica, other: wire.ProgressResponse) -> bool:
    """As far as this replica's log reaches."""
    origin, store = replica.coordinator.partition.entry.origin, replica.store
    if not 0 < other.size <= store.size:
        return False
    is_root = len(other.root) == len(store.durable.root())
    return not (
        is_root and replica.coordinator.signer.holds(Checkpoint(origin, other.size, other.root))
    )
