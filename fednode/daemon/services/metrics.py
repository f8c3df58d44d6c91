"""A served peer's Prometheus metrics.

Every label comes from the protocol, the manifest or the settings, so no caller can add a series.
A scrape calls no other peer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fednode.errors import FednodeError
from fednode.federation.coordinator import Coordinator
from fednode.federation.status import UNREACHABLE, peer_status, sinks_of
from fednode.federation.witness.overdue_anchors import unanchored_seconds
from fednode.federation.witness.watcher import FORKED, OK, UNRECONCILED
from fednode.graph import kinds
from fednode.graph.times import SECOND
from fednode.partition import pending
from fednode.partition.commit.commit import Receipt
from fednode.peer.directory import PeerDirectory
from fednode.rpc import api_values
from fednode.trust.expiry import certificate_ends

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_STORE_SINK = "store"
_PENDING = {
    api_values.WAITING: ("waiting_approvals", "Refusals that wait for an approval."),
    api_values.QUEUED: ("queued_steps", "Queued steps that no worker has claimed."),
    api_values.OVERDUE: ("overdue_steps", "Queued steps unclaimed for longer than claim_within."),
    api_values.RUNNING: ("running_steps", "Claimed steps with no outcome yet."),
}


class Measured(Protocol):
    """An open peer, or a replica."""

    directory: PeerDirectory

    @property
    def coordinator(self) -> Coordinator: ...


class Metrics:
    def __init__(self, peer: Measured) -> None:
        self.registry = registry = CollectorRegistry()
        self._latency = Histogram(
            "fednode_commit_seconds",
            "From the start of a commit call to its durable answer.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._commits = Counter("fednode_commits", "Nodes stored by commits.", registry=registry)
        self._refusals = Counter("fednode_refusals", "Steps refused.", registry=registry)
        self._calls = Counter(
            "fednode_calls", "Calls to the API port.", ["method", "code"], registry=registry
        )
        # A rate misses the first rise of a series that did not start at 0.
        for code in ("ok", "overloaded", "storage-failure", "database-away", "damaged", "error"):
            self._calls.labels("Commit", code)
        self.healthy = Gauge("fednode_healthy", "1 if health says SERVING.", registry=registry)
        registry.register(_State(peer))
        registry.register(_Errors(peer))
        ProcessCollector(registry=registry)

    def count_call(self, method: str, code: str, seconds: float) -> None:
        self._calls.labels(method, code).inc()
        if (method, code) == ("Commit", "ok"):
            self._latency.observe(seconds)

    def count_receipts(self, receipts: Sequence[Receipt]) -> None:
        stored = [one.entry.header.core.kind for one in receipts if not one.replayed]
        self._commits.inc(len(stored))
        self._refusals.inc(stored.count(kinds.REFUSAL))


class _Errors(Collector):
    def __init__(self, peer: Measured) -> None:
        self._troubles = peer.coordinator.troubles

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(
            "fednode_background_errors", "Failures of background work.", labels=["work", "code"]
        )
        for labels, count in sorted(self._troubles.counts().items()):
            family.add_metric(labels, count)
        yield family


class _State(Collector):
    def __init__(self, peer: Measured) -> None:
        self._coordinator = peer.coordinator
        self._claim_within = round(peer.directory.config.claim_within * SECOND)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        newest, witnessed = self._coordinator.book.of(self._coordinator.partition.entry.origin)
        anchored, cosigned = (0 if head is None else head.size for head in (newest, witnessed))
        # Read last, so that it is never below the other two.
        size = self._coordinator.partition.store.size
        yield _gauge("log_entries", "The size of this partition's log.", size)
        yield _gauge("unanchored_entries", "Entries that no anchor covers.", size - anchored)
        yield _gauge("witness_lag_entries", "Entries that no quorum covers.", size - cosigned)
        yield from self._standing()
        stored: list[GaugeMetricFamily] = []
        # The rest matters most while the database is away.
        with suppress(FednodeError):
            stored = list(self._stored(size, anchored, cosigned))
        yield _gauge("store_readable", "1 if this scrape could read the store.", bool(stored))
        yield from stored

    def _standing(self) -> Iterator[GaugeMetricFamily]:
        coordinator = self._coordinator
        federation = coordinator.partition.federation
        yield _gauge("frozen", "1 if the peer refuses to commit.", bool(coordinator.signer.frozen))
        yield _gauges(
            "forked",
            "1 if a proof is held that the partition's present log has two histories.",
            "partition",
            {
                prefix: bool(coordinator.forks.of(entry.origin))
                for prefix, entry in federation.current.partitions.items()
            },
        )
        states = GaugeMetricFamily(
            "fednode_peer_state", "1 for each other peer's state.", labels=["partition", "state"]
        )
        for other in coordinator.others:
            now = peer_status(coordinator, other).state
            for state in (OK, UNREACHABLE, UNRECONCILED, FORKED):
                states.add_metric([other.prefix, state], state == now)
        yield states
        yield _gauges(
            "certificate_expiry_timestamp_seconds",
            "When the partition's TLS certificate expires.",
            "partition",
            {prefix: end.timestamp() for prefix, end in certificate_ends(federation).items()},
        )
        failing = {sink.name: bool(sink.problem) for sink in sinks_of(coordinator)}
        yield _gauge(
            "store_durability_warning",
            "1 if the database's settings could lose an acknowledged commit.",
            failing.pop(_STORE_SINK, False),
        )
        yield _gauges("sink_failing", "1 if the last attempt at it failed.", "sink", failing)

    def _stored(self, size: int, anchored: int, cosigned: int) -> Iterator[GaugeMetricFamily]:
        yield _gauges(
            "peer_unanchored_seconds",
            "Since this witness saw a head of the partition that no anchor covers.",
            "partition",
            unanchored_seconds(self._coordinator),
        )
        now = self._coordinator.world.clock()
        self._coordinator.partition.expiries.catch_up(now)
        with self._coordinator.partition.store.reading() as tables:

            def age(position: int) -> float:
                if not 0 <= position < size:
                    return 0
                return max(0, now - tables.nodes.at(position).header.core.time) / SECOND

            if anchored:
                yield _gauge("anchor_age_seconds", "Since the newest anchor.", age(anchored - 1))
            yield _gauge(
                "anchor_lag_seconds", "The age of the oldest unanchored entry.", age(anchored)
            )
            yield _gauge(
                "witness_lag_seconds", "The age of the oldest unwitnessed entry.", age(cosigned)
            )
            for sort, (name, meaning) in _PENDING.items():
                yield _gauge(name, meaning, pending.count(tables, sort, now - self._claim_within))


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"fednode_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"fednode_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
