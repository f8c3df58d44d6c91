"""Chooses the strand that a long value continues, so that a chat's history is stored once.

A writer's `reach` is the lineage that they may read, and a strand is only for writers of one reach.
If one who may read more could take it over, its loss would tell the others that a value which they
may not read is like theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fednode.graph.fields.recent_values import RecentValue, RecentValues, continued
from fednode.graph.fields.splices import Splice, weight_of
from fednode.graph.fields.values import SHARED_SIZES
from fednode.store.sql.batching import Batching
from fednode.store.tables.strands import ADD_PIECE, ADD_SHARE, StrandEnd, Strands
from fednode.v1 import node_pb2 as pb

_REMEMBERED_BYTES = 2**25
# A strand ends before reading a value costs so many times its size.
_MOST_WEIGHT = 4
_IN_OBJECT = StrandEnd(0, 0, 0)


class Sharing:
    """The writer's. Other threads may call only the methods that take a reader's `strands`."""

    def __init__(self, session: Batching) -> None:
        self._session = session
        self._strands = Strands(session)
        self.forget()

    def forget(self) -> None:
        """After a rollback, and whenever a value leaves the store."""
        # By strand, or by reach and run for a value that lies in an object.
        self._ends = RecentValues[StrandEnd](_REMEMBERED_BYTES)
        self._last_piece: int | None = None

    def spares(self, lineage: str, reach: str, body: pb.Body, strands: Strands) -> int:
        """About how many of the body's bytes repeat what is stored."""
        if not (values := _long_values(body).values()):
            return 0
        stored, spared = self._not_remembered(lineage, reach, strands), 0
        for value in values:
            ends = (*self._ends.candidates(value, lineage, reach), *stored)
            # A file that is sent twice stays an object. One that changes may be a chat.
            changed = (one for one in ends if one.place.strand or one.value != value)
            if way := continued(changed, value, lineage):
                spared += len(value) - weight_of(way[1])
        return spared

    def value_at(
        self,
        strand: int,
        piece: int,
        encoding: int,
        may_read: Callable[[str], bool],
        strands: Strands,
    ) -> bytes:
        end = self._ends.get(strand)
        # The writer may have given these numbers to another's value, in a write that is still open.
        # Raw bytes must not then pass for JSON, which was checked.
        is_it = end and (end.place.piece, end.place.encoding) == (piece, encoding)
        if end and is_it and may_read(end.lineage):
            return end.value
        return strands.value_at(strand, piece)

    def share(self, core: pb.Core, reach: str, position: int, body: pb.Body) -> pb.Body:
        """Stores its long values, and returns the rest."""
        if not (values := _long_values(body)):
            return body
        rest = without_values(body, values)
        begun = core.lineage if core.seq else None
        for end in reversed(self._not_remembered(begun, reach, self._strands)):
            self._ends.add(end.place.strand, end, reach)
        for field, value in values.items():
            place = self._continue(value, core.lineage, reach)
            place = place._replace(encoding=body.fields[field].encoding)
            spared = _size_in_body(body.fields[field]) - _size_in_body(rest.fields[field])
            share = position, field, place.strand, place.piece, spared, len(reach)
            self._session.insert(ADD_SHARE, share)
            self._ends.add(place.strand, RecentValue(value, core.lineage, place), reach)
        return rest

    def notice(self, core: pb.Core, reach: str, body: pb.Body) -> None:
        """For a body that went to an object. If the next is like it, that one starts a strand."""
        if values := _long_values(body).values():
            longest = RecentValue(max(values, key=len), core.lineage, _IN_OBJECT)
            self._ends.add((reach, core.lineage), longest, reach)

    def _continue(self, value: bytes, lineage: str, reach: str) -> StrandEnd:
        if self._last_piece is None:
            self._last_piece = self._strands.last_piece()
        ends = (one for one in self._ends.candidates(value, lineage, reach) if one.place.strand)
        way = continued(ends, value, lineage)
        if way and way[0].place.weight + weight_of(way[1]) <= _MOST_WEIGHT * len(value):
            (strand, piece, weight, _), splices = way[0].place, way[1]
        else:
            if way:
                self._ends.remove(way[0].place.strand)
            strand, piece, weight, splices = self._last_piece + 1, 0, 0, [Splice(0, 0, value)]
        for splice in splices:
            piece = self._last_piece = self._last_piece + 1
            self._session.insert(ADD_PIECE, (piece, strand, *splice))
        return StrandEnd(strand, piece, weight + weight_of(splices))

    def _not_remembered(
        self, lineage: str | None, reach: str, strands: Strands
    ) -> list[RecentValue[StrandEnd]]:
        """The ends that a restart, an erasure or want of room took from memory, newest first."""
        used: list[int] = []
        if lineage and not self._ends.has_run(lineage, reach):
            used += strands.last_used_by(lineage)
        used += [] if self._ends.has_reach(reach) else strands.last_used()
        ends = (strands.end_of(one, reach) for one in dict.fromkeys(used))
        return [one for one in ends if one]


def without_values(body: pb.Body, fields: Iterable[int]) -> pb.Body:
    rest = pb.Body()
    rest.CopyFrom(body)
    for field in fields:
        rest.fields[field].ClearField("value")
    return rest


def _long_values(body: pb.Body) -> dict[int, bytes]:
    values = enumerate(one.value for one in body.fields)
    return {field: value for field, value in values if len(value) in SHARED_SIZES}


def _size_in_body(field: pb.Field) -> int:
    return pb.Body(fields=[field]).ByteSize()
