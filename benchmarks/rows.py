"""Each comparison and its target, and how the two sides take turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import audits, commits, graph_steps, growth, proxied_calls, replicated, served_steps
from benchmarks.bench import Bench, Store
from benchmarks.peers import cometbft, etcd, first_release, git, hypercore, merkle, witness
from benchmarks.peers.install import Unavailable, python_version

Side = Callable[[Bench], float]


@dataclass(frozen=True)
class Beside:
    name: str
    measure: Side
    syncs: str
    signs: str
    # Installs the peer, if it is not there yet.
    version: Callable[[], str] = str


@dataclass(frozen=True)
class Row:
    # `{small}` and `{large}` stand for the sizes of the stores, here and in the peer's name.
    title: str
    measure: Side
    beside: Beside
    target: float | None
    # A rate must reach its target, and a time must stay within it.
    is_rate: bool = True


@dataclass(frozen=True)
class Compared:
    row: Row
    ours: list[float]
    theirs: list[float]
    version: str
    # Why the peer has no figures.
    unavailable: str = ""

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def met(self) -> bool:
        ratio, target = statistics.median(self.ratios), self.row.target
        return target is None or (ratio >= target if self.row.is_rate else ratio <= target)


def compare(row: Row, bench: Bench) -> Compared:
    ours: list[float] = []
    theirs: list[float] = []
    try:
        version = row.beside.version()
    except Unavailable as error:
        ours = [row.measure(bench) for _ in range(bench.repeats)]
        return Compared(row, ours, theirs, "", str(error))
    turns = [(ours, row.measure), (theirs, row.beside.measure)]
    for _ in range(bench.repeats):
        for figures, measure in turns:
            figures.append(measure(bench))
        # Neither side always inherits the other's dirty pages.
        turns.reverse()
    return Compared(row, ours, theirs, version)


def _at_both_sizes(title: str, measure: Callable[[Bench, Store], float]) -> Row:
    return Row(
        f"{title} at {{large}} nodes",
        lambda bench: measure(bench, bench.large),
        Beside("the same at {small}", lambda bench: measure(bench, bench.small), "same", "same"),
        1.3,
        is_rate=False,
    )


def _the_engine(measure: Side) -> Beside:
    name = "four CometBFT {version} nodes with its `persistent_kvstore`, as many callers, no TLS"
    return Beside(name, measure, "each block", "votes only", cometbft.version)


ROWS = {
    "single": Row(
        "One commit at a time, embedded",
        commits.one_at_a_time,
        Beside(
            "witness-log {version}, keeping payloads",
            witness.append,
            "each append",
            "checkpoints only",
            witness.version,
        ),
        1,
    ),
    "batch": Row(
        "Commits in batches of 1,000",
        commits.in_batches,
        Beside("git {version} `fast-import`, SHA-256", git.load, "at the end", "no", git.version),
        0.3,
    ),
    "threads": Row(
        "32 threads committing through `connect`",
        commits.from_threads,
        Beside("etcd {version} puts, 32 threads, no TLS", etcd.put, "yes", "no", etcd.version),
        0.8,
    ),
    "connect": Row(
        "One commit through `connect`",
        commits.connected,
        Beside("an embedded one", commits.embedded, "same", "same"),
        2.5,
        is_rate=False,
    ),
    "json": Row(
        "A step and its outcome through the JSON API",
        served_steps.through_json,
        Beside("the same through `connect`", served_steps.through_connect, "same", "same"),
        None,
        is_rate=False,
    ),
    "totals": Row(
        "One commit that adds to two totals, under a rule that caps them",
        commits.with_totals,
        Beside("one under a policy with no totals", commits.embedded, "same", "same"),
        None,
        is_rate=False,
    ),
    "proof": Row(
        "An inclusion proof at {small} nodes, just after opening",
        audits.prove,
        Beside("pymerkle {version}, warm", merkle.prove, "only reads", "no", merkle.version),
        1,
    ),
    "fetch": Row(
        "Fetch and verify {small} nodes over gRPC",
        audits.fetch,
        Beside(
            "Hypercore {version}, verified replication",
            hypercore.replicate,
            "no",
            "its head",
            hypercore.version,
        ),
        1.5,
    ),
    "verify": Row(
        "Verify a {small}-node bundle offline",
        audits.verify,
        Beside("`git fsck --full` {version}, SHA-256", git.fsck, "only reads", "no", git.version),
        0.2,
    ),
    "langgraph": Row(
        "Overhead of a governed LangGraph step",
        graph_steps.governed,
        Beside(
            '`SqliteSaver` {version}, `durability="sync"`',
            graph_steps.checkpointed,
            "each step",
            "no",
            partial(python_version, "langgraph-checkpoint-sqlite"),
        ),
        1.2,
        is_rate=False,
    ),
    "proxy": Row(
        "Added time of a call through `fednode proxy`",
        proxied_calls.added,
        Beside("two commits through `connect`, plus 2 ms", proxied_calls.allowed, "same", "same"),
        1,
        is_rate=False,
    ),
    "foreign": Row(
        "A commit with a new foreign parent",
        commits.on_a_foreign_parent,
        Beside(
            "the same in fednode {version}",
            first_release.on_a_foreign_parent,
            "same",
            "same",
            first_release.version,
        ),
        1,
        is_rate=False,
    ),
    "replicas": Row(
        "32 threads committing to four replicas",
        replicated.from_threads,
        _the_engine(cometbft.from_threads),
        0.5,
    ),
    "replicas-latency": Row(
        "One commit to four replicas",
        replicated.one_caller,
        _the_engine(cometbft.one_caller),
        3,
        is_rate=False,
    ),
    "replicas-cost": Row(
        "32 threads committing to four replicas",
        replicated.from_threads,
        Beside("the same to a single peer", commits.from_threads, "same", "same"),
        None,
    ),
    "replicas-cost-latency": Row(
        "One commit to four replicas",
        replicated.one_caller,
        Beside("one to a single peer", commits.connected, "same", "same"),
        None,
        is_rate=False,
    ),
    "grown-commit": _at_both_sizes("A commit", growth.commit),
    "grown-query": _at_both_sizes("A query of one run", growth.query),
    "grown-anchor": _at_both_sizes("An anchor", growth.anchor),
}
