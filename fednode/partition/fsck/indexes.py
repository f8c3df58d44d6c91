"""What the tree, the censuses and the marks must hold, given the headers so far."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from heapq import nlargest
from typing import Any, cast

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.fields.values import decode_fields
from fednode.partition import handover, label_index, pending
from fednode.partition.approvals.standing import ending_of
from fednode.partition.census import LAST_CENSUS
from fednode.partition.commit.indexing import ERASED, leave_marks, stop_waiting
from fednode.partition.commit.retries import is_refusal_of, overtake
from fednode.partition.fsck.report import FsckReport, require
from fednode.partition.restore import lost_history, lost_sums
from fednode.proof import census
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.store.tables import backlog, runs
from fednode.store.tables.log import LOWEST_STORED_LEVEL
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import leaf_hash

# The roles that are read by a range of names.
_RANGED = (
    label_index.END,
    backlog.WAITING,
    backlog.UNUSED,
    backlog.QUEUED,
    backlog.RELEASED + backlog.CLAIMABLE,
    backlog.RELEASED + backlog.EXPIRING,
)


class ExpectedTrees:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._stored = tables.tree.reader()
        self.log = Frontier()
        self.hashes = 0
        self.runs: dict[str, Frontier] = {}
        # Each run as the last census counted it, and the runs that have grown since.
        self._counted: dict[str, bytes] = {}
        self._grown: set[str] = set()
        self._census_root = census.EMPTY_CENSUS

    def add(self, entry: NodeEntry, findings: FsckReport) -> None:
        core, where = entry.header.core, (entry.position, entry.header.ref)
        if core.kind == kinds.CENSUS:
            with findings.noting(*where):
                self._check_census(entry)
        run, leaf = self.runs.setdefault(core.lineage, Frontier()), leaf_hash(entry.header.ref.id)
        if core.seq != run.size:
            findings.add(f"it is number {core.seq} of its run, where {run.size} belongs", *where)
        run.append(leaf)
        self._grown.add(core.lineage)
        for level, index, digest in self.log.append(leaf):
            if level >= LOWEST_STORED_LEVEL:
                self.hashes += 1
                with findings.noting(*where):
                    require(
                        self._stored(level, index) == digest, "a tree hash that ends here is wrong"
                    )

    def finish(self, findings: FsckReport) -> None:
        for lineage, frontier in self._counted.items():
            with findings.noting():
                stored = self._tables.census.frontier(lineage).to_bytes()
                require(stored == frontier, f"the census keeps a wrong state for {lineage}")

    def _check_census(self, entry: NodeEntry) -> None:
        tables, stated = self._tables, entry.header.core.census
        grown = {name: self.runs[name] for name in self._grown}
        before, self._census_root, self._grown = self._census_root, stated.root, set()
        self._counted.update((name, run.to_bytes()) for name, run in grown.items())
        summaries = {name: RunSummary(run.size, run.root()) for name, run in grown.items()}
        root, records = census.update(tables.census.record, before, tables.partition, summaries)
        require(
            (root, entry.position) == (stated.root, stated.size), "the census miscounts the log"
        )
        for digest, record in records.items():
            require(tables.census.record(digest) == record, "a record of this census is damaged")


class ExpectedMarks:
    """It stands in for the writer's transaction, so that the commit path's own code sets them."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._expected: dict[tuple[str, str], int] = {}
        self._in_run: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._tracks_labels = bool(tables.meta.get(label_index.TRACKED))
        self._counts: Counter[str] = Counter()
        # By run, its newest node, if that is work.
        self._work: dict[str, int] = {}
        self.find = tables.find

    def marked(self, role: str, name: str = "") -> NodeEntry | None:
        position = self._expected.get((role, name))
        return None if position is None else self._tables.nodes.at(position)

    def marked_between(self, role: str, low: str, high: str, limit: int) -> list[NodeEntry]:
        names = (name for name in self._in_run[role, low.partition(" ")[0]] if low < name < high)
        positions = sorted(self._expected[role, name] for name in nlargest(limit, names))
        return list(map(self._tables.nodes.at, positions))

    def mark(self, role: str, name: str, entry: NodeEntry) -> None:
        self._expected[role, name] = entry.position
        if role in _RANGED:
            self._in_run[role, name.partition(" ")[0]].add(name)

    def unmark(self, role: str, *names: str) -> None:
        for name in names:
            self._expected.pop((role, name), None)
            if role in _RANGED:
                self._in_run[role, name.partition(" ")[0]].discard(name)

    def count(self, name: str, change: int) -> None:
        self._counts[name] += change
        if not self._counts[name]:
            del self._counts[name]

    def add(self, entry: NodeEntry, parents: Sequence[NodeEntry]) -> None:
        core, as_transaction = entry.header.core, cast("Any", self)
        leave_marks(as_transaction, entry, parents)
        self._add_to_run(entry)
        if self._tracks_labels:
            label_index.note_labels(self, entry, parents)
        if core.kind == kinds.CENSUS:
            self.mark(LAST_CENSUS, "", entry)
        elif core.kind == kinds.ERASURE:
            self.mark(ERASED, "", entry)
            stop_waiting(as_transaction, parents[0])
        elif core.kind == kinds.HANDOVER:
            handover.leave_marks(as_transaction, entry)
        elif core.kind == kinds.TOTAL:
            lost_sums.leave_marks(as_transaction, entry)
        elif core.kind == kinds.RECOVERY:
            lost_history.leave_marks(
                as_transaction, entry, decode_fields(self._tables.nodes.body(entry).fields)
            )

    def finish(self, findings: FsckReport) -> None:
        rows = self._tables.session.all("SELECT role, name, position FROM marks")
        stored = {
            (role, name): position
            for role, name, position in rows
            if role not in backlog.OF_APPROVALS or not self._may_be_left(role, name, position)
        }
        for (role, name), position in stored.items():
            if role == backlog.OVERTAKEN:
                self._allow_overtaken(name, position)
        for position in {at for (role, _), at in stored.items() if role == backlog.WAITING}:
            self._allow_waiting(position)
        self._excuse_unused(set(map(tuple, rows)))
        for role, name in sorted(stored.keys() | self._expected.keys(), key=repr):
            if (position := self._expected.get((role, name))) != stored.get((role, name)):
                findings.add(f"the mark {role!r:.40} for {name!r:.100} is wrong", position)
        rows = self._tables.session.all("SELECT name, total FROM counts")
        totals = {row[0]: row[1] for row in rows}
        for name in sorted(totals.keys() | self._counts.keys(), key=repr):
            if totals.get(name) != self._counts.get(name):
                findings.add(f"the count {name!r:.100} is wrong")

    def _may_be_left(self, role: str, name: str, position: int) -> bool:
        """Whether such a mark is due depends on the policy and the clock. Its node does not."""
        nodes = self._tables.nodes
        with suppress(FednodeError):
            if role == backlog.OUTLIVED:
                is_named = name.startswith(f"{position} ")
                return is_named and nodes.at(position).header.core.kind == kinds.APPROVAL
            if role == backlog.UNUSED:
                lineage = nodes.at(position).header.core.lineage
                is_named = name == backlog.unused_name(lineage, position)
            else:
                is_named = name[16:] == f" {position:x}"
            return is_named and bool(nodes.about(position, kinds.APPROVAL))
        return False

    def _excuse_unused(self, rows: set[tuple[Any, ...]]) -> None:
        """Only one that is missing is wrong. The first release took approvals that came late."""
        nodes = self._tables.nodes
        unused = {name: at for (role, name), at in self._expected.items() if role == backlog.UNUSED}
        for name, at in unused.items():
            with suppress(FednodeError):
                if (backlog.UNUSED, name, at) in rows or ending_of(
                    self._tables, nodes.at(at), nodes.about(at, kinds.APPROVAL)
                ):
                    self.unmark(backlog.UNUSED, name)

    def _allow_overtaken(self, name: str, position: int) -> None:
        """No header says that a step repeats a refusal, but the two must be alike."""
        with suppress(FednodeError, ValueError):
            if 0 <= int(name) < position:
                refusal, step = map(self._tables.nodes.at, (int(name), position))
                if is_refusal_of(refusal.header.core, step.header.core):
                    overtake(cast("Any", self), refusal, step)

    def _allow_waiting(self, position: int) -> None:
        """Whether a refusal has enough approvals depends on the policy and the clock."""
        with suppress(FednodeError):
            if approvals := self._tables.nodes.about(position, kinds.APPROVAL):
                refusal = self._tables.nodes.at(position)
                if ending_of(self._tables, refusal, approvals) is None:
                    pending.enter(cast("Any", self), backlog.WAITING, refusal)

    def _add_to_run(self, entry: NodeEntry) -> None:
        core = entry.header.core
        work = self._work.pop(core.lineage, None)
        if core.kind in kinds.WORK:
            self._work[core.lineage] = entry.position
        elif work is not None and runs.may_follow_work(core.lineage, core.kind):
            self._expected[runs.LAST_WORK, core.lineage] = work
