"""What a replica adds to a peer's metrics. A scrape calls no other replica."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fednode.replication.handling import DISAGREES, OK, REBUILDING, UNREACHABLE
from fednode.replication.monitoring.standing import standings
from fednode.replication.replica import OpenReplica


class ReplicaGauges(Collector):
    def __init__(self, replica: OpenReplica) -> None:
        self._replica = replica

    def collect(self) -> Iterator[GaugeMetricFamily]:
        heights = GaugeMetricFamily(
            "fednode_replica_height",
            "The last block that the replica says it has carried out.",
            labels=["replica"],
        )
        states = GaugeMetricFamily(
            "fednode_replica_state", "1 for each replica's state.", labels=["replica", "state"]
        )
        for row in standings(self._replica):
            if row.state != UNREACHABLE:
                heights.add_metric([row.name], row.height)
            for state in (OK, REBUILDING, DISAGREES, UNREACHABLE):
                states.add_metric([row.name, state], state == row.state)
        yield from (heights, states)
        yield GaugeMetricFamily(
            "fednode_decided_height",
            "The last block that this replica's engine has decided.",
            self._replica.progress().decided,
        )
