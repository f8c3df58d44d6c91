"""Chooses the strand that a long value continues, so that a chat's history is stored once.

Only values of one run are compared. Whoever may write to a run may read it, so neither a size nor
a time tells them anything new.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fednode.store.splices import Splice, splices_between
from fednode.store.sql.batching import Batching
from fednode.store.tables.strands import (
    ADD_PIECE,
    ADD_SHARE,
    LONGEST_VALUE,
    StrandEnd,
    Strands,
    weight_of,
)
from fednode.v1 import node_pb2 as pb

# A shorter value would save less than its rows cost.
_SHARED_SIZES = range(2**11, LONGEST_VALUE + 1)
_ENDS_A_RUN = 8
_REMEMBERED_BYTES = 2**25
# A strand ends before reading a value costs so many times its size.
_MOST_WEIGHT = 4


class Sharing:
    """The writer's. Other threads may call only `spares`."""

    def __init__(self, session: Batching) -> None:
        self._session = session
        self._strands = Strands(session)
        # By run, the one that was used longest ago first.
        self._ends: dict[str, Sequence[StrandEnd]] = {}
        self.forget()

    def forget(self) -> None:
        """After a rollback, and whenever a value leaves the store."""
        self._ends.clear()
        self._remembered = 0
        self._last_piece: int | None = None

    def spares(self, lineage: str, body: pb.Body, strands: Strands) -> int:
        """About how many of the body's bytes repeat what its run has. `strands` is a reader's."""
        if not (values := _long_values(body).values()):
            return 0
        ends = self._ends.get(lineage) or strands.ends(lineage, _ENDS_A_RUN)
        spared = 0
        for value in values:
            # A file that is sent twice stays an object. One that changes may be a chat.
            if nearest := _nearest(
                (one for one in ends if one.strand or one.value != value), value
            ):
                spared += len(value) - weight_of(nearest[1])
        return spared

    def share(self, core: pb.Core, position: int, body: pb.Body) -> pb.Body:
        """Stores its long values, and returns the rest."""
        if not (values := _long_values(body)):
            return body
        rest = without_values(body, values)
        ends = self._recall(core)
        for field, value in values.items():
            end = self._continue(ends, value)
            spared = _size_in_body(body.fields[field]) - _size_in_body(rest.fields[field])
            self._session.insert(ADD_SHARE, (position, field, end.strand, end.piece, spared))
            ends = [end, *(one for one in ends if one.strand != end.strand)][:_ENDS_A_RUN]
        self._remember(core.lineage, ends)
        return rest

    def notice(self, core: pb.Core, body: pb.Body) -> None:
        """For a body that went to an object. If the next is like it, that one starts a strand."""
        if values := _long_values(body).values():
            stored = [one for one in self._recall(core) if one.strand]
            self._remember(core.lineage, [StrandEnd(0, 0, max(values, key=len), 0), *stored])

    def _continue(self, ends: Sequence[StrandEnd], value: bytes) -> StrandEnd:
        if self._last_piece is None:
            self._last_piece = self._strands.last_piece()
        nearest = _nearest((one for one in ends if one.strand), value)
        if not nearest or nearest[0].weight + weight_of(nearest[1]) > _MOST_WEIGHT * len(value):
            nearest = StrandEnd(self._last_piece + 1, 0, b"", 0), [Splice(0, 0, value)]
        (strand, piece, _, weight), splices = nearest
        for splice in splices:
            piece = self._last_piece = self._last_piece + 1
            self._session.insert(ADD_PIECE, (piece, strand, *splice))
        return StrandEnd(strand, piece, value, weight + weight_of(splices))

    def _recall(self, core: pb.Core) -> Sequence[StrandEnd]:
        if core.lineage in self._ends:
            return self._ends[core.lineage]
        return self._strands.ends(core.lineage, _ENDS_A_RUN) if core.seq else ()

    def _remember(self, lineage: str, ends: Sequence[StrandEnd]) -> None:
        self._remembered += _size_of(ends) - _size_of(self._ends.pop(lineage, ()))
        self._ends[lineage] = ends
        while self._remembered > _REMEMBERED_BYTES:
            self._remembered -= _size_of(self._ends.pop(next(iter(self._ends))))


def without_values(body: pb.Body, fields: Iterable[int]) -> pb.Body:
    rest = pb.Body()
    rest.CopyFrom(body)
    for field in fields:
        rest.fields[field].ClearField("value")
    return rest


def _long_values(body: pb.Body) -> dict[int, bytes]:
    values = enumerate(one.value for one in body.fields)
    return {field: value for field, value in values if len(value) in _SHARED_SIZES}


def _nearest(ends: Iterable[StrandEnd], value: bytes) -> tuple[StrandEnd, list[Splice]] | None:
    """Most of it must stay, or two chats with one opening would undo each other's edits."""
    # Comparing with a far longer one would cost its size, and could not succeed.
    fitting = (end for end in ends if len(end.value) * 3 // 4 <= len(value))
    ways = ((end, splices_between(end.value, value)) for end in fitting)
    close = (way for way in ways if sum(one.removed for one in way[1]) <= len(way[0].value) // 4)
    return min(close, key=lambda way: weight_of(way[1]), default=None)


def _size_in_body(field: pb.Field) -> int:
    return pb.Body(fields=[field]).ByteSize()


def _size_of(ends: Iterable[StrandEnd]) -> int:
    return sum(len(one.value) for one in ends)
