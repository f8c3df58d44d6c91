"""Long values, each stored as edits to an earlier one.

A strand is a series of pieces, each one splice. A field's share names a piece: its value is what
the strand gives up to there. The body's own row keeps the rest of the field, with its salt.
Its writer's reach is a prefix of the node's lineage, so the share has only the length of that.

Invariant: a byte of a piece is zero unless it is part of some share's value.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from typing import NamedTuple

from fednode.errors import Damaged
from fednode.graph.fields.recent_values import MOST_COMPARED, RecentValue
from fednode.graph.fields.splices import Splice, spliced, surviving, weight_of
from fednode.graph.fields.values import SHARED_SIZES
from fednode.store.sql.database import Row, Session
from fednode.store.tables.values import PIECES, flag_shuffled

ADD_PIECE = "INSERT INTO pieces VALUES (?, ?, ?, ?, ?)"
ADD_SHARE = "INSERT INTO shares VALUES (?, ?, ?, ?, ?, ?)"
# How much longer a node's body is than its row, or NULL if it shares nothing.
SPARED = "(SELECT CAST(sum(spared) AS BIGINT) FROM shares WHERE node = nodes.position)"

_END = 2**62
_RECENT_NODES = 64


class StrandEnd(NamedTuple):
    # 0 for a value that lies in an object, and so in no strand.
    strand: int
    piece: int
    # The cost of reading it.
    weight: int
    # Of the field that made it. None for one that was read back from the store.
    encoding: int | None = None


def _is_piece(row: Row) -> bool:
    _, start, removed, _ = row
    is_typed = tuple(map(type, row)) == (int, int, int, bytes)
    return is_typed and 0 <= start <= start + removed < SHARED_SIZES.stop


class Strands:
    def __init__(self, session: Session) -> None:
        self._session = session

    def values_of(self, position: int) -> dict[int, bytes]:
        """By the field's index in its body."""
        return {field: self.value_at(*share) for field, share in self.shares_of(position).items()}

    def value_at(self, strand: int, piece: int) -> bytes:
        return spliced(self._pieces(strand, 0, piece).values())

    def shares_of(self, position: int) -> dict[int, tuple[int, int]]:
        sql = "SELECT field, strand, piece FROM shares WHERE node = ?"
        return {row[0]: (row[1], row[2]) for row in self._session.all(sql, (position,))}

    def last_piece(self) -> int:
        row = self._session.one("SELECT number FROM pieces ORDER BY number DESC LIMIT 1")
        return 0 if row is None else int(row[0])

    def last_used(self) -> list[int]:
        """A few strands, newest first."""
        sql = "SELECT strand FROM shares ORDER BY node DESC LIMIT ?"
        return [row[0] for row in self._session.all(sql, (MOST_COMPARED,))]

    def last_used_by(self, lineage: str) -> list[int]:
        rows = self._session.all(
            f"SELECT position, {SPARED} FROM nodes "
            "WHERE lineage = (SELECT number FROM lineages WHERE name = ?) "
            "ORDER BY seq DESC LIMIT ?",
            (lineage, _RECENT_NODES),
        )
        shares = (one for at, spared in rows if spared for one in self.shares_of(at).values())
        return list(dict.fromkeys(strand for strand, _ in shares))[:MOST_COMPARED]

    def end_of(self, strand: int, reach: str) -> RecentValue[StrandEnd] | None:
        """None unless it was written with just that reach."""
        row = self._session.one(
            "SELECT (SELECT name FROM nodes JOIN lineages ON number = lineage "
            "WHERE position = node), reach_length FROM shares WHERE strand = ? "
            "ORDER BY piece DESC LIMIT 1",
            (strand,),
        )
        if not (row and row[0] and row[1] == len(reach) and row[0].startswith(reach)):
            return None
        # A damaged strand must not stop its run, which starts another.
        with suppress(Damaged):
            if pieces := self._pieces(strand, 0, _END):
                place = StrandEnd(strand, max(pieces), weight_of(pieces.values()))
                return RecentValue(spliced(pieces.values()), row[0], place)
        return None

    def release(self, position: int, fields: Collection[int] | None = None) -> None:
        """Blanks what only these fields of the node used, or only any of its fields."""
        for field, (strand, piece) in self.shares_of(position).items():
            if fields is None or field in fields:
                sql = "DELETE FROM shares WHERE node = ? AND field = ?"
                self._session.run(sql, (position, field))
                unused = self._unused(strand, *self._around(strand, piece))
                sql = "UPDATE pieces SET added = ? WHERE strand = ? AND number = ?"
                self._session.run_many(sql, [(new, strand, number) for new, number in unused])

    def give_up(self, positions: Collection[int]) -> None:
        """For bodies that now lie elsewhere. A strand's unused end takes no more room."""
        strands = {strand for one in positions for strand, _ in self.shares_of(one).values()}
        for position in positions:
            self.release(position)
        for strand in strands:
            last, _ = self._around(strand, _END)
            sql = "DELETE FROM pieces WHERE strand = ? AND number > ? AND number <= ?"
            self._session.run(sql, (strand, last, _END))
        if strands:
            flag_shuffled(self._session, PIECES)

    def not_blank(self) -> Iterator[int]:
        """The pieces that break the invariant."""
        rows = self._session.all(
            "SELECT strand, piece FROM shares UNION SELECT strand, 0 FROM pieces ORDER BY 1, 2"
        )
        for strand, group in groupby(rows, lambda row: row[0]):
            for before, after in pairwise([*(row[1] for row in group), 0]):
                yield from (number for _, number in self._unused(strand, before, after))

    def _around(self, strand: int, piece: int) -> tuple[int, int]:
        """The pieces of the nearest shares on each side, or 0. One at the piece itself is both."""
        before, after = (
            self._session.one(
                f"SELECT piece FROM shares WHERE strand = ? AND {side} LIMIT 1",
                (strand, piece),
            )
            for side in ("piece <= ? ORDER BY piece DESC", "piece >= ? ORDER BY piece")
        )
        return before[0] if before else 0, after[0] if after else 0

    def _unused(self, strand: int, before: int, after: int) -> list[tuple[bytes, int]]:
        """The pieces between two neighbouring shares that have to be blanked, as they must be.

        A byte that is removed never comes back, so it is in use only if it lasts until `after`.
        """
        pieces = self._pieces(strand, before, after or _END)
        splices = list(pieces.values())
        kept = surviving(splices) if after else [bytes(len(one.added)) for one in splices]
        return [
            (new, number)
            for number, old, new in zip(pieces, splices, kept, strict=True)
            if new != old.added
        ]

    def _pieces(self, strand: int, after: int, last: int) -> dict[int, Splice]:
        rows = self._session.all(
            "SELECT number, start, removed, added FROM pieces "
            "WHERE strand = ? AND number > ? AND number <= ? ORDER BY number",
            (strand, after, last),
        )
        if not all(map(_is_piece, rows)):
            raise Damaged(f"a piece of the shared values in strand {strand} cannot be read")
        return {row[0]: Splice(*row[1:]) for row in rows}
