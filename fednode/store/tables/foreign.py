"""Other partitions' nodes that ours rest on, with proofs that outlive their owners."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fednode.errors import Damaged
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.store.sql.database import Session, pack_hashes, unpack_hashes
from fednode.store.tables.nodes import NodeEntry, read_body, read_entry
from fednode.store.tables.replies import file_reply, replies_to
from fednode.store.tables.values import with_revision
from fednode.v1 import node_pb2 as pb


@dataclass(frozen=True)
class ForeignNode:
    header: Header
    # Only a delegation or a reply that is addressed to this partition comes with one.
    body: pb.Body | None
    index: int
    inclusion: list[bytes]
    origin: str
    size: int
    head: bytes


class LaterAnchor(NamedTuple):
    note: bytes
    consistency: list[bytes]


class Foreign:
    def __init__(self, session: Session) -> None:
        self._session = session

    def entry(self, ref: Ref) -> NodeEntry | None:
        sql = "SELECT -number, id, header FROM foreign_nodes WHERE id = ?"
        row = self._session.one(sql, (ref.id,))
        entry = None if row is None else read_entry(row)
        return entry if entry is not None and entry.header.ref == ref else None

    def starting_with(self, digits: str) -> list[NodeEntry]:
        bounds = [
            bytes.fromhex(digits[:8].ljust(8, "0")),
            bytes.fromhex(digits[:8].ljust(130, "f")),
        ]
        sql = "SELECT -number, id, header FROM foreign_nodes WHERE id >= ? AND id <= ?"
        return [read_entry(row) for row in self._session.all(sql, bounds)]

    def messages(self) -> list[NodeEntry]:
        sql = "SELECT -number, id, header FROM foreign_nodes WHERE body IS NOT NULL"
        return [read_entry(row) for row in self._session.all(sql)]

    def message(self, id: bytes) -> list[NodeEntry]:
        sql = "SELECT -number, id, header, length(body) FROM foreign_nodes WHERE id = ?"
        return [read_entry(row) for row in self._session.all(sql, (id,)) if row[3] is not None]

    def replies(self, ids: Sequence[bytes]) -> list[NodeEntry]:
        """Those that answer any of at most a page of nodes."""
        numbers = replies_to(self._session, ids)
        return [NodeEntry(-number, self.evidence(-number).header) for number in numbers]

    def after(self, number: int) -> list[NodeEntry]:
        """The next few, in the order in which they were stored."""
        sql = (
            "SELECT -number, id, header FROM foreign_nodes "
            "WHERE number > ? ORDER BY number LIMIT 500"
        )
        return [read_entry(row) for row in self._session.all(sql, (number,))]

    def evidence(self, position: int) -> ForeignNode:
        row = self._session.one(
            "SELECT -number, id, header, coalesce(revised, body), position, inclusion, origin, "
            "size, note FROM foreign_nodes JOIN foreign_heads USING (origin, size) "
            f"{with_revision('-number')} WHERE number = ?",
            (-position,),
        )
        if row is None:
            raise Damaged(f"the stored foreign node {-position}, or its head, is missing")
        header = read_entry(row).header
        body = None if row[3] is None else read_body(row[3], header)
        return ForeignNode(header, body, row[4], unpack_hashes(row[5]), row[6], row[7], row[8])

    def keep(self, evidence: ForeignNode) -> NodeEntry:
        if held := self.entry(evidence.header.ref):
            return held
        self._session.run(
            "INSERT INTO foreign_heads (origin, size, note) VALUES (?, ?, ?) "
            "ON CONFLICT DO NOTHING",
            (evidence.origin, evidence.size, evidence.head),
        )
        number = 1 + (self._session.all("SELECT max(number) FROM foreign_nodes")[0][0] or 0)
        self._session.run(
            "INSERT INTO foreign_nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                number,
                evidence.header.ref.id,
                evidence.origin,
                evidence.size,
                evidence.index,
                pack_hashes(evidence.inclusion),
                evidence.header.raw,
                None if evidence.body is None else evidence.body.SerializeToString(),
            ),
        )
        if evidence.body is not None:
            file_reply(self._session, number, evidence.header)
        return NodeEntry(-number, evidence.header)

    def unwitnessed_origins(self) -> list[str]:
        sql = "SELECT DISTINCT origin FROM foreign_heads WHERE anchor IS NULL ORDER BY origin"
        return [row[0] for row in self._session.all(sql)]

    def unwitnessed_heads(self, origin: str, up_to: int, limit: int) -> list[bytes]:
        sql = (
            "SELECT note FROM foreign_heads WHERE origin = ? AND size <= ? AND anchor IS NULL "
            "ORDER BY size LIMIT ?"
        )
        return [row[0] for row in self._session.all(sql, (origin, up_to, limit))]

    def backed_heads(
        self, origin: str, after: int, below: int, limit: int
    ) -> list[tuple[int, bytes, bytes]]:
        """The size, note and later anchor of each, smallest first."""
        sql = (
            "SELECT size, note, anchor FROM foreign_heads "
            "WHERE origin = ? AND size > ? AND size < ? AND anchor IS NOT NULL "
            "ORDER BY size LIMIT ?"
        )
        rows = self._session.all(sql, (origin, after, below, limit))
        return [(row[0], row[1], row[2]) for row in rows]

    def later_anchor(self, origin: str, size: int) -> LaterAnchor | None:
        row = self._session.one(
            "SELECT anchor, consistency FROM foreign_heads "
            "WHERE origin = ? AND size = ? AND anchor IS NOT NULL",
            (origin, size),
        )
        return None if row is None else LaterAnchor(row[0], unpack_hashes(row[1]))

    def later_anchors(self, origin: str) -> list[bytes]:
        sql = "SELECT DISTINCT anchor FROM foreign_heads WHERE origin = ? AND anchor IS NOT NULL"
        return [row[0] for row in self._session.all(sql, (origin,))]

    def drop_later_anchor(self, origin: str, note: bytes) -> None:
        sql = "UPDATE foreign_heads SET anchor = NULL WHERE origin = ? AND anchor = ?"
        self._session.run(sql, (origin, note))

    def set_later_anchor(self, origin: str, size: int, later: LaterAnchor) -> None:
        self._session.run(
            "UPDATE foreign_heads SET anchor = ?, consistency = ? WHERE origin = ? AND size = ?",
            (later.note, pack_hashes(later.consistency), origin, size),
        )
