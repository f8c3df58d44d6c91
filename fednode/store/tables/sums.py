"""The openings of the sums that each node's tallies commit to. They are no part of its body."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.store.sql.database import Session
from fednode.v1 import node_pb2 as pb


class Sums:
    def __init__(self, session: Session) -> None:
        self._session = session

    def add(self, position: int, openings: Sequence[pb.Field]) -> None:
        stored = pb.Body(fields=openings).SerializeToString()
        self._session.run("INSERT INTO sums VALUES (?, ?)", (position, stored))

    def of(self, position: int) -> dict[str, pb.Field]:
        """By the total's name."""
        row = self._session.one("SELECT openings FROM sums WHERE position = ?", (position,))
        return {} if row is None else {one.name: one for one in pb.Body.FromString(row[0]).fields}
