"""All the tables as one session sees them, and the writer's view, which can also append."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fednode.admission.state import SUM, WINDOW
from fednode.graph import kinds
from fednode.graph.body import withholding
from fednode.graph.hashing import Algorithm
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.store.blobs.shelves import Shelves
from fednode.store.schema import Meta
from fednode.store.sharing import Sharing, without_values
from fednode.store.sql.database import Session, placeholders
from fednode.store.tables import secret_steps
from fednode.store.tables.access import AccessLog, Secrets
from fednode.store.tables.arrivals import Arrivals
from fednode.store.tables.backlog import Backlog
from fednode.store.tables.counts import MARK, Counting, Counts
from fednode.store.tables.extents import Extent, Extents
from fednode.store.tables.facets import OpenBlock
from fednode.store.tables.foreign import Foreign
from fednode.store.tables.log import (
    LOWEST_STORED_LEVEL,
    CensusTables,
    Heads,
    Timestamps,
    TreeHashes,
    tree_row,
)
from fednode.store.tables.nodes import NodeEntry, Nodes, chunks, key_check, short_id
from fednode.store.tables.notes import MetaNotes
from fednode.store.tables.runs import IS_REFUSAL, MARK_LAST_WORK, Runs, may_follow_work
from fednode.store.tables.spans import HeldSpans
from fednode.store.tables.strands import Strands
from fednode.store.tables.sums import ADD_OPENINGS, Sums, packed
from fednode.store.tables.values import revise, shrink
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import leaf_hash
from fednode.v1 import node_pb2 as pb

_CACHED_ITEMS = 8192
_CACHED_HEADER_BYTES = 4096
_INSERT_NODE = "INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


@dataclass(frozen=True)
class Owner:
    """Whose tables they are, and where the bodies lie that they do not hold."""

    partition: str
    algorithm: Algorithm
    shelves: Shelves


class Tables:
    def __init__(self, session: Session, owner: Owner) -> None:
        self.session = session
        self.partition = owner.partition
        self.algorithm = owner.algorithm
        self.extents = Extents(session)
        self.meta = Meta(session)
        self.nodes = Nodes(session, owner.shelves, in_writer=isinstance(self, Transaction))
        self.tree = TreeHashes(session, owner.algorithm)
        self.foreign = Foreign(session)
        self.heads = Heads(session)
        self.census = CensusTables(session)
        self.secrets = Secrets(session)
        self.accesses = AccessLog(session)
        self.timestamps = Timestamps(session)
        self.held_spans = HeldSpans(session)
        self.arrivals = Arrivals(session)
        self.notes = MetaNotes(session)
        self.runs = Runs(session)
        self.backlog = Backlog(session)
        self.sums = Sums(session)
        self.strands = Strands(session)

    def find(self, ref: Ref) -> NodeEntry | None:
        local = ref.partition == self.partition
        return self.nodes.by_id(ref.id) if local else self.foreign.entry(ref)

    def marked(self, role: str, name: str = "") -> NodeEntry | None:
        return self.nodes.marked(role, name)

    def stored_sums(self, position: int) -> Mapping[str, pb.Field]:
        return self.sums.stored(position)

    def body(self, entry: NodeEntry, *, values: bool = True) -> pb.Body | None:
        if entry.position < 0:
            return self.foreign.evidence(entry.position).body
        return self.nodes.body(entry, values=values)


@dataclass(slots=True)
class _Run:
    number: int
    length: int
    # It began since the caches were last emptied, so they hold every key that it has.
    is_cached_whole: bool = False
    # Its newest nodes, as far as this writer appended them.
    tail: tuple[Ref, ...] = ()
    # It is known to have none, so that a step need not look for any.
    lacks_refusal: bool = False


class Transaction(Tables):
    """It remembers what it lately wrote or read, until `reload` follows a rollback."""

    def __init__(self, session: Session, owner: Owner) -> None:
        self._batching = Counting(session)
        super().__init__(self._batching, owner)
        self._keyed: dict[tuple[int, str], NodeEntry] = {}
        # Since the writer last told those who wait. It may hold runs whose nodes were taken back.
        self.grown_runs: set[str] = set()
        self._runs: dict[str, _Run] = {}
        self._recent: dict[Ref, NodeEntry] = {}
        self._marks: dict[tuple[str, str], NodeEntry | None] = {}
        self._sums: dict[int, Mapping[str, pb.Field]] = {}
        self.sharing = Sharing(self._batching)
        self.reload()

    def reload(self) -> None:
        self._runs.clear()
        self._recent.clear()
        self._keyed.clear()
        self._marks.clear()
        self._sums.clear()
        self.sharing.forget()
        self.tree.forget()
        self._block = OpenBlock()
        self.frontier = Frontier.read(self.nodes.size(), self.tree.reader())

    def find(self, ref: Ref) -> NodeEntry | None:
        return self._recent.get(ref) or super().find(ref)

    def by_key(self, lineage: str, key: str) -> NodeEntry | None:
        run = self._run(lineage)
        if run is None:
            return None
        entry = self._keyed.get((run.number, key))
        return entry if entry or run.is_cached_whole else self.nodes.by_key(run.number, key)

    def next_seq(self, lineage: str) -> int:
        run = self._run(lineage)
        return 0 if run is None else run.length

    def newest_work(self, lineage: str, among: int) -> Iterator[Header]:
        """Newest first, among so many of a run's nodes. The first few usually need no query."""
        if (run := self._run(lineage)) is None:
            return
        tail = [entry.header for entry in map(self.find, reversed(run.tail)) if entry]
        yield from (node for node in tail if node.core.kind in kinds.WORK)
        for position, kind in self.runs.newest(run.number, self.frontier.size, among)[len(tail) :]:
            if kind in kinds.WORK:
                yield self.nodes.at(position).header

    def newest_refusals(self, lineage: str, limit: int) -> list[int]:
        """Their positions, newest first."""
        if (run := self._run(lineage)) is None or run.lacks_refusal:
            return []
        rows = self.runs.newest(run.number, self.frontier.size, limit, IS_REFUSAL)
        run.lacks_refusal = not rows
        return [row[0] for row in rows]

    def marked(self, role: str, name: str = "") -> NodeEntry | None:
        if entry := self._batching.unwritten_marks.get((role, name)):
            return entry
        if (role, name) not in self._marks:
            _make_room(self._marks)
            self._marks[role, name] = self.nodes.marked(role, name)
        return self._marks[role, name]

    def marked_between(self, role: str, low: str, high: str, limit: int) -> list[NodeEntry]:
        """Those with the last names between the two, in the order of the log."""
        rows = self.session.all(
            "SELECT position FROM marks WHERE role = ? AND name > ? AND name < ? "
            "ORDER BY name DESC LIMIT ?",
            (role, low, high, limit),
        )
        positions = sorted(row[0] for row in rows)
        return [entry for chunk in chunks(positions) for entry in self.nodes.entries(chunk)]

    def mark(self, role: str, name: str, entry: NodeEntry) -> None:
        if role in (SUM, WINDOW):
            self._batching.unwritten_marks[role, name] = entry
        else:
            self._batching.insert(MARK, (role, name, entry.position))
        self._marks.pop((role, name), None)

    def unmark(self, role: str, *names: str) -> None:
        sql = f"DELETE FROM marks WHERE role = ? AND name IN ({placeholders(len(names))})"
        self.session.run(sql, (role, *names))
        for name in names:
            self._marks.pop((role, name), None)

    def count(self, name: str, change: int) -> None:
        self._batching.unwritten[name] += change

    def total(self, name: str) -> int:
        return Counts(self.session).get(name) + self._batching.unwritten[name]

    def append(
        self,
        header: Header,
        body: pb.Body,
        parents: Sequence[NodeEntry],
        key: str = "",
        extent: Extent | None = None,
        reach: str = "",
    ) -> NodeEntry:
        """With an `extent`, the body lies there already. `reach` is what its writer may read."""
        core, id = header.core, header.ref.id
        position = self.frontier.size
        run = self._run(core.lineage) or self._new_run(core.lineage)
        subject = parents[0].position if core.kind in kinds.ABOUT_FIRST_PARENT else None
        indexed = (run.number, core.seq, core.kind, core.zone, core.time)
        keyed = (key, key_check(key, position)) if key else (None, None)
        whole = body.SerializeToString()
        if extent is None:
            rest = self.sharing.share(core, reach or core.lineage, position, body)
            stored = whole if rest is body else rest.SerializeToString()
        else:
            self.sharing.notice(core, reach or core.lineage, body)
            stored = skeleton(body, self.algorithm)
        insert = self._batching.insert
        self.session.note_log_entry()
        self.grown_runs.add(core.lineage)
        insert(_INSERT_NODE, (position, short_id(id), *indexed, *keyed, subject, header.raw))
        if core.seq and may_follow_work(core.lineage, core.kind):
            insert(MARK_LAST_WORK, (core.lineage, run.number, core.seq - 1))
        insert("INSERT INTO bodies VALUES (?, ?)", (position, stored))
        for note in secret_steps.notes_of(core, whole, position):
            insert(secret_steps.NOTE, note)
        if extent is not None:
            self.extents.add(position, extent)
        for parent in parents:
            insert("INSERT INTO edges VALUES (?, ?)", (parent.position, position))
        for level, index, digest in self.frontier.append(leaf_hash(id)):
            if level >= LOWEST_STORED_LEVEL:
                insert("INSERT INTO tree VALUES (?, ?)", tree_row(level, index, digest))
        self._block.add(self.session, self.partition, position, core)
        run.length += 1
        run.tail = (*run.tail[-1:], header.ref)
        run.lacks_refusal &= core.kind != kinds.REFUSAL
        entry = NodeEntry(position, header)
        if len(header.raw) + len(key) > _CACHED_HEADER_BYTES:
            run.is_cached_whole = False
            return entry
        if len(self._recent) >= _CACHED_ITEMS:
            self._recent.clear()
            self._keyed.clear()
            for other in (run, *self._runs.values()):
                other.is_cached_whole = False
        self._recent[header.ref] = entry
        if key:
            self._keyed[run.number, key] = entry
        return entry

    def stored_sums(self, position: int) -> Mapping[str, pb.Field]:
        if position not in self._sums:
            _make_room(self._sums)
            self._sums[position] = self.sums.stored(position)
        return self._sums[position]

    def add_sums(self, position: int, stored: Sequence[pb.Field]) -> None:
        self._batching.insert(ADD_OPENINGS, (position, packed(stored)))
        _make_room(self._sums)
        self._sums[position] = {one.name: one for one in stored}

    def blank_sums(self, position: int, names: Collection[str]) -> None:
        """The old bytes stay in the files until the store is scrubbed."""
        self.sums.blank(position, names)
        self._sums.pop(position, None)

    def replace_body(self, entry: NodeEntry, body: pb.Body) -> None:
        """The old bytes stay in the files until the store is scrubbed."""
        position = entry.position
        self.sharing.forget()
        self.strands.release(position, {at for at, one in enumerate(body.fields) if one.commitment})
        rest = without_values(body, self.strands.shares_of(position))
        revise(self.session, position, rest.SerializeToString())
        self.extents.remove(position)

    def shrink_bodies(self, skeletons: dict[int, bytes]) -> None:
        """For those that now lie elsewhere, by position."""
        self.sharing.forget()
        self.strands.give_up(skeletons)
        shrink(self.session, skeletons)

    def _run(self, lineage: str) -> _Run | None:
        run = self._runs.get(lineage)
        if run is None and (number := self.nodes.lineage_number(lineage)) is not None:
            _make_room(self._runs)
            run = self._runs[lineage] = _Run(number, self.nodes.run_length(number))
        return run

    def _new_run(self, lineage: str) -> _Run:
        # The position of a run's first node numbers the run.
        run = _Run(self.frontier.size, 0, is_cached_whole=True)
        self.session.run("INSERT INTO lineages VALUES (?, ?)", (run.number, lineage))
        _make_room(self._runs)
        self._runs[lineage] = run
        return run


def skeleton(body: pb.Body, algorithm: Algorithm) -> bytes:
    """The names and commitments, which are all that most disclosures need."""
    return withholding(body, algorithm, lambda _: False).SerializeToString()


def _make_room(cache: dict[Any, Any]) -> None:
    if len(cache) >= _CACHED_ITEMS:
        cache.clear()
