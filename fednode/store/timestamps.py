"""An authority's RFC 3161 responses, each over one of this partition's anchors."""

from __future__ import annotations

from fednode.store.database import Session
from fednode.tlog.checkpoint import Checkpoint

# The name under which a served peer reports on its authority.
SINK = "timestamps"


class Timestamps:
    def __init__(self, session: Session) -> None:
        self._session = session

    def add(self, anchor: Checkpoint, token: bytes) -> None:
        """The first token stays, since an earlier time says more."""
        self._session.run(
            "INSERT INTO timestamps VALUES (?, ?, ?, ?) ON CONFLICT (origin, size) DO NOTHING",
            (anchor.origin, anchor.size, anchor.root, token),
        )

    def first_from(self, anchor: Checkpoint) -> tuple[Checkpoint, bytes] | None:
        """The token of this anchor, or else of the next one that has any."""
        row = self._session.one(
            "SELECT size, root, token FROM timestamps WHERE origin = ? AND size >= ? "
            "ORDER BY size LIMIT 1",
            (anchor.origin, anchor.size),
        )
        return None if row is None else (Checkpoint(anchor.origin, row[0], row[1]), row[2])
