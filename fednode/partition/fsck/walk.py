"""One pass over the log, oldest first, so that the first problem names the first bad node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fednode.errors import Damaged
from fednode.graph import kinds
from fednode.graph.commitments import check_opening
from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition.fsck.bound_runs import check_fold
from fednode.partition.fsck.indexes import ExpectedMarks, ExpectedTrees
from fednode.partition.fsck.report import FsckReport, require
from fednode.partition.fsck.signatures import check_evidence
from fednode.partition.fsck.sums import ExpectedSums
from fednode.partition.query import held
from fednode.store.schema import UNSCRUBBED
from fednode.store.sql.database import placeholders
from fednode.store.tables.facets import BLOCK, facets_of, periods_of
from fednode.store.tables.nodes import NodeEntry, chunks, read_entry, read_key
from fednode.store.tables.values import is_blank_where_revised
from fednode.store.transaction import Tables
from fednode.trust.federation import Federation
from fednode.v1 import node_pb2 as pb

_RECENT = 10_000
_ROWS = (
    "SELECT position, short_id, header, name, seq, kind, zone, time, key, key_check, subject, "
    "object "
    "FROM nodes LEFT JOIN extents USING (position) LEFT JOIN lineages ON number = lineage "
    "WHERE position >= ? AND position <= ? ORDER BY position"
)


class NodeRow(NamedTuple):
    position: int
    short_id: int
    header: bytes
    lineage: str | None
    seq: int
    kind: str
    zone: str
    time: int
    key: str | None
    key_check: int | None
    subject: int | None
    object: str | None


def check_store(
    tables: Tables,
    federation: Federation,
    findings: FsckReport,
    read_elsewhere: Callable[[NodeEntry], pb.Body] | None,
) -> None:
    """`tables` is a snapshot. With no `read_elsewhere`, objects and cold storage are not read."""
    walk = _Walk(tables, findings, read_elsewhere)
    if walk.through_log():
        walk.finish()
        with findings.noting():
            discarded = any(extent.length for extent in tables.extents.discarded())
            findings.unfinished = discarded or bool(tables.meta.get(UNSCRUBBED))
            check_evidence(tables, federation, findings)


class _Walk:
    def __init__(
        self,
        tables: Tables,
        findings: FsckReport,
        read_elsewhere: Callable[[NodeEntry], pb.Body] | None,
    ) -> None:
        self._tables = tables
        self._findings = findings
        self._read_elsewhere = read_elsewhere
        self._trees = ExpectedTrees(tables)
        self._marks = ExpectedMarks(tables)
        self._sums = ExpectedSums(tables)
        self._recent: dict[Ref, NodeEntry] = {}
        self._edges: list[tuple[int, int]] = []
        self._edge_count = 0
        # By position, the closed fields that no erasure has accounted for yet.
        self._closed: dict[int, set[str]] = {}

    def through_log(self) -> bool:
        """False if a header is lost, since all that follows would only repeat the news."""
        findings = self._findings
        for chunk in chunks(range(self._tables.nodes.size())):
            before = findings.nodes
            with findings.noting(before):
                rows = map(NodeRow._make, self._tables.session.all(_ROWS, (chunk[0], chunk[-1])))
                for row in rows:
                    if row.position != findings.nodes or not self._take(row):
                        break
                self._check_edges()
            if findings.nodes != chunk[-1] + 1:
                findings.add("the log cannot be read past this entry", findings.nodes)
                return False
        findings.root = self._trees.log.root()
        return True

    def finish(self) -> None:
        findings, session = self._findings, self._tables.session
        for position, names in self._closed.items():
            ref = self._tables.nodes.at(position).header.ref
            findings.add(f"the field {min(names)!r} is gone, and no erasure took it", position, ref)
        with findings.noting():
            self._trees.finish(findings)
            self._marks.finish(findings)
            self._check_facets()
            self._sums.finish()
            for piece in self._tables.strands.not_blank():
                findings.add(f"piece {piece} of the shared values holds bytes that no field uses")
            for table, expected in (
                ("nodes", findings.nodes),
                ("bodies", findings.nodes),
                ("sums", self._sums.rows),
                ("edges", self._edge_count),
                ("tree", self._trees.hashes),
                ("lineages", len(self._trees.runs)),
            ):
                count = session.all(f"SELECT count(*) FROM {table}")[0][0]
                require(
                    count == expected, f"the table {table} has {count:,} rows, not {expected:,}"
                )

    def _take(self, row: NodeRow) -> bool:
        findings = self._findings
        try:
            entry = read_entry(row)
        except Damaged:
            place = f"node {row.seq} of {row.lineage}, whose id starts {row.short_id:012x}"
            findings.add(
                f"the header does not match its id. It was stored as {place}", row.position
            )
            return False
        where = (entry.position, entry.header.ref)
        with findings.noting(*where):
            self._check_body(entry, row)
        with findings.noting(*where):
            self._check_header(entry, row)
        with findings.noting(*where):
            self._sums.add(entry)
        self._trees.add(entry, findings)
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        self._recent[entry.header.ref] = entry
        findings.nodes += 1
        return True

    def _check_header(self, entry: NodeEntry, row: NodeRow) -> None:
        header = Header.parse(entry.header.raw)
        core = header.core
        parents = [self._recent.get(ref) or held(self._tables, ref) for ref in header.parents]
        self._edges += ((parent.position, entry.position) for parent in parents)
        self._marks.add(entry, parents)
        if core.kind == kinds.ERASURE:
            self._check_erased(parents[0], core.parents[0].takes)
        require(core.partition == self._tables.partition, "it is another partition's node")
        require(all(one.position < entry.position for one in parents), "a parent comes after it")
        envelope = envelope_of(core, header.core_bytes, [parent.header for parent in parents])
        require(envelope == header.envelope, "its envelope does not follow from its parents")
        subject = parents[0].position if core.kind in kinds.ABOUT_FIRST_PARENT else None
        for name in ("lineage", "seq", "kind", "zone", "time"):
            require(
                getattr(row, name) == getattr(core, name), f"it is indexed under a wrong {name}"
            )
        require(row.subject == subject, "it is indexed under a wrong subject")
        read_key(row.position, row.key, row.key_check)
        if core.kind == kinds.BINDING:
            check_fold(self._tables, entry)

    def _check_body(self, entry: NodeEntry, row: NodeRow) -> None:
        body = self._tables.nodes.body(entry, values=False)
        check_opening(body, entry.header.core.body)
        if row.object is None:
            if closed := {field.name for field in body.fields if field.commitment}:
                self._closed[entry.position] = closed
                is_blank = is_blank_where_revised(self._tables.session, entry.position)
                require(is_blank, "the row that held its erased field is not blank")
        elif self._read_elsewhere is not None:
            check_opening(self._read_elsewhere(entry), entry.header.core.body)

    def _check_erased(self, subject: NodeEntry, names: Sequence[str]) -> None:
        if (closed := self._closed.get(subject.position)) is not None:
            closed.difference_update(names)
            if not closed:
                del self._closed[subject.position]
        elsewhere = subject.position >= 0 and self._tables.extents.of(subject.position)
        if elsewhere and self._read_elsewhere is not None:
            body: pb.Body | None = self._read_elsewhere(subject)
        else:
            body = self._tables.body(subject, values=False)
        kept = [one.name for one in (body.fields if body else ()) if not one.commitment]
        require(not set(kept) & set(names), f"{subject.header.ref} still holds what this erased")

    def _check_facets(self) -> None:
        # By block, a sum over its rows, since there are too many to hold.
        session, stored = self._tables.session, defaultdict[int, int](int)
        for table in ("facets", "periods"):
            with session.scan(f"SELECT * FROM {table}") as rows:
                for row in rows:
                    stored[row[1]] += hash(repr(tuple(row)))
        partition = self._tables.partition
        for block in range(self._findings.nodes // BLOCK):
            expected = [*facets_of(session, partition, block), *periods_of(session, block)]
            if stored.pop(block, None) != sum(hash(repr(row)) for row in expected):
                where = f"the {BLOCK} entries from {block * BLOCK}"
                self._findings.add(f"the index for queries is wrong for {where}")
        require(not stored, "the index for queries goes beyond the log")

    def _check_edges(self) -> None:
        edges, self._edges = self._edges, []
        self._edge_count += len(edges)
        stored = set()
        for parents in chunks(sorted({parent for parent, _ in edges})):
            sql = (
                f"SELECT parent, child FROM edges WHERE parent IN ({placeholders(len(parents))}) "
                "AND child >= ? AND child <= ?"
            )
            stored.update(self._tables.session.all(sql, (*parents, edges[0][1], edges[-1][1])))
        for parent, child in edges:
            if (parent, child) not in stored:
                ref = self._tables.nodes.at(child).header.ref
                self._findings.add("the index lacks an edge to one of its parents", child, ref)
