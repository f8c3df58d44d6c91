"""All the tables as one session sees them, and the writer's view, which can also append."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.store.access_log import AccessLog
from fednode.store.census import CensusTables
from fednode.store.database import Session
from fednode.store.foreign import Foreign
from fednode.store.heads import Heads
from fednode.store.held_spans import HeldSpans
from fednode.store.nodes import Entry, Nodes, short_id
from fednode.store.schema import UNSCRUBBED, Meta
from fednode.store.secrets import Secrets
from fednode.store.timestamps import Timestamps
from fednode.store.tree import Tree
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import leaf_hash
from fednode.v1 import node_pb2 as pb

_CACHED_ITEMS = 4096
_CACHED_HEADER_BYTES = 4096
_INSERT_NODE = "INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


class Tables:
    def __init__(self, session: Session, partition: str) -> None:
        self.session = session
        self.partition = partition
        self.meta = Meta(session)
        self.nodes = Nodes(session)
        self.tree = Tree(session)
        self.foreign = Foreign(session)
        self.heads = Heads(session)
        self.census = CensusTables(session)
        self.secrets = Secrets(session)
        self.accesses = AccessLog(session)
        self.timestamps = Timestamps(session)
        self.held_spans = HeldSpans(session)

    def find(self, ref: Ref) -> Entry | None:
        local = ref.partition == self.partition
        return self.nodes.by_id(ref.id) if local else self.foreign.entry(ref)

    def body(self, entry: Entry) -> pb.Body | None:
        local = entry.position >= 0
        return self.nodes.body(entry) if local else self.foreign.evidence(entry.position).body


@dataclass(slots=True)
class _Run:
    number: int
    length: int


class Transaction(Tables):
    """It remembers what it lately wrote or read, until `reload` follows a rollback."""

    def __init__(self, session: Session, partition: str) -> None:
        super().__init__(session, partition)
        self._runs: dict[str, _Run] = {}
        self._recent: dict[Ref, Entry] = {}
        self._marks: dict[tuple[str, str], Entry | None] = {}
        self.reload()

    def reload(self) -> None:
        self._runs.clear()
        self._recent.clear()
        self._marks.clear()
        self.frontier = Frontier.read(self.nodes.size(), self.tree.reader())

    def find(self, ref: Ref) -> Entry | None:
        return self._recent.get(ref) or super().find(ref)

    def by_key(self, lineage: str, key: str) -> Entry | None:
        run = self._run(lineage)
        return None if run is None else self.nodes.by_key(run.number, key)

    def next_seq(self, lineage: str) -> int:
        run = self._run(lineage)
        return 0 if run is None else run.length

    def marked(self, role: str, name: str = "") -> Entry | None:
        if (role, name) not in self._marks:
            _make_room(self._marks)
            self._marks[role, name] = self.nodes.marked(role, name)
        return self._marks[role, name]

    def mark(self, role: str, name: str, entry: Entry) -> None:
        self.session.run(
            "INSERT INTO marks VALUES (?, ?, ?) "
            "ON CONFLICT (role, name) DO UPDATE SET position = excluded.position",
            (role, name, entry.position),
        )
        self._marks.pop((role, name), None)

    def unmark(self, role: str, name: str) -> None:
        self.session.run("DELETE FROM marks WHERE role = ? AND name = ?", (role, name))
        self._marks.pop((role, name), None)

    def append(
        self, header: Header, body: pb.Body, parents: Sequence[Entry], key: str = ""
    ) -> Entry:
        core, id = header.core, header.ref.id
        position = self.frontier.size
        run = self._run(core.lineage) or self._new_run(core.lineage)
        subject = parents[0].position if core.kind in kinds.ABOUT_FIRST_PARENT else None
        indexed = (run.number, core.seq, core.kind, core.zone, core.time, key or None, subject)
        self.session.run(
            _INSERT_NODE,
            (position, short_id(id), id, *indexed, header.raw, body.SerializeToString()),
        )
        if parents:
            edges = [(parent.position, position) for parent in parents]
            self.session.run_many("INSERT INTO edges VALUES (?, ?)", edges)
        self.tree.add(self.frontier.append(leaf_hash(id)))
        run.length += 1
        entry = Entry(position, header)
        if len(header.raw) <= _CACHED_HEADER_BYTES:
            _make_room(self._recent)
            self._recent[header.ref] = entry
        return entry

    def replace_body(self, entry: Entry, body: pb.Body) -> None:
        """The old bytes stay in the files until the store is scrubbed."""
        table = (
            "nodes SET body = ? WHERE position"
            if entry.position >= 0
            else "foreign_nodes SET body = ? WHERE number"
        )
        self.session.run(f"UPDATE {table} = ?", (body.SerializeToString(), abs(entry.position)))
        self.meta.set(UNSCRUBBED, "yes")

    def _run(self, lineage: str) -> _Run | None:
        run = self._runs.get(lineage)
        if run is None and (number := self.nodes.lineage_number(lineage)) is not None:
            _make_room(self._runs)
            run = self._runs[lineage] = _Run(number, self.nodes.run_length(number))
        return run

    def _new_run(self, lineage: str) -> _Run:
        # The position of a run's first node numbers the run.
        run = _Run(self.frontier.size, 0)
        self.session.run("INSERT INTO lineages VALUES (?, ?)", (run.number, lineage))
        _make_room(self._runs)
        self._runs[lineage] = run
        return run


def _make_room(
    cache: dict[str, _Run] | dict[Ref, Entry] | dict[tuple[str, str], Entry | None],
) -> None:
    if len(cache) >= _CACHED_ITEMS:
        cache.clear()
