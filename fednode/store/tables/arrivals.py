"""Digests of the spans and log records that were received, by which a resend is known.

Those of contents are keyed, and an erasure destroys the key.
"""

from __future__ import annotations

from fednode.store.sql.database import Session


class Arrivals:
    def __init__(self, session: Session) -> None:
        self._session = session

    def era_of(self, digest: bytes) -> int | None:
        """The number of the key that was in use when it was first added."""
        row = self._session.one("SELECT era FROM arrivals WHERE digest = ?", (digest,))
        return None if row is None else int(row[0])

    def add(self, digest: bytes, era: int) -> None:
        sql = "INSERT INTO arrivals VALUES (?, ?) ON CONFLICT (digest) DO NOTHING"
        self._session.run(sql, (digest, era))
