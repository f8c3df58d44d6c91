"""The openings of the sums that each node's tallies commit to. They are no part of its body.

Once an amount is erased, its series (one holder's sums in one window) is closed. One sum is then
kept, and each later step stores only what has been added since, which gives nothing away. Both
tables hold values, so their rows are appended and blanked, and never moved: see values.py.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from fednode.errors import Damaged
from fednode.store.schema import UNSCRUBBED, Meta
from fednode.store.sql.database import Row, Session
from fednode.v1 import node_pb2 as pb

M = TypeVar("M", bound=Message)

ADD_OPENINGS = "INSERT INTO sums VALUES (?, ?)"

_KEPT = "SELECT number, series, position, tally, kept FROM kept_sums"


class KeptSum(NamedTuple):
    number: int
    series: str
    # The node whose sum it is.
    position: int
    # The total, the window, and a commitment of its own to the value.
    tally: pb.Tally
    # None once it is dropped.
    opening: pb.Field | None


def is_blank(stored: pb.Field) -> bool:
    return not any(stored.value) and not any(stored.salt)


class Sums:
    def __init__(self, session: Session) -> None:
        self._session = session

    def of(self, position: int) -> dict[str, pb.Field]:
        """By the total's name. Those that an erasure has taken are left out."""
        return {name: one for name, one in self.stored(position).items() if any(one.salt)}

    def stored(self, position: int) -> dict[str, pb.Field]:
        """Each is an opening, or blank, or with no salt what was added since the kept sum."""
        row = self._session.one("SELECT openings FROM sums WHERE position = ?", (position,))
        return {} if row is None else {one.name: one for one in _parsed(pb.Body, row[0]).fields}

    def positions_from(self, start: int, limit: int) -> list[int]:
        sql = "SELECT position FROM sums WHERE position >= ? ORDER BY position LIMIT ?"
        return [row[0] for row in self._session.all(sql, (start, limit))]

    def blank(self, position: int, names: Collection[str]) -> None:
        stored = list(self.stored(position).values())
        if doomed := [one for one in stored if one.name in names and not is_blank(one)]:
            for one in doomed:
                one.salt, one.value = bytes(len(one.salt)), bytes(len(one.value))
            sql = "UPDATE sums SET openings = ? WHERE position = ?"
            self._session.run(sql, (packed(stored), position))
            Meta(self._session).set(UNSCRUBBED, "yes")

    def keep(self, series: str, position: int, tally: pb.Tally, opening: pb.Field | None) -> None:
        """It closes the series, and takes the place of any sum that was kept for it."""
        ((last,),) = self._session.all("SELECT max(number) FROM kept_sums")
        kept = b"" if opening is None else opening.SerializeToString()
        row = ((last or 0) + 1, series, position, tally.SerializeToString(), kept)
        self._session.run("INSERT INTO kept_sums VALUES (?, ?, ?, ?, ?)", row)

    def kept(self, series: str) -> KeptSum | None:
        """None if the series is not closed."""
        sql = f"{_KEPT} WHERE series = ? ORDER BY series DESC, number DESC LIMIT 1"
        row = self._session.one(sql, (series,))
        return None if row is None else _kept_sum(row)

    def all_kept(self) -> list[KeptSum]:
        """Oldest first."""
        return list(map(_kept_sum, self._session.all(f"{_KEPT} ORDER BY number")))

    def drop(self, number: int) -> None:
        where = "WHERE number = ?"
        ((size,),) = self._session.all(f"SELECT length(kept) FROM kept_sums {where}", (number,))
        self._session.run(f"UPDATE kept_sums SET kept = ? {where}", (bytes(size), number))
        Meta(self._session).set(UNSCRUBBED, "yes")


def packed(openings: Sequence[pb.Field]) -> bytes:
    return pb.Body(fields=openings).SerializeToString()


def _kept_sum(row: Row) -> KeptSum:
    opening = _parsed(pb.Field, row[4]) if any(row[4]) else None
    return KeptSum(row[0], row[1], row[2], _parsed(pb.Tally, row[3]), opening)


def _parsed(message: type[M], stored: bytes) -> M:
    try:
        return message.FromString(stored)
    except (DecodeError, TypeError):
        raise Damaged("a stored sum of a total cannot be read") from None
