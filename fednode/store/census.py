"""The records of every census, and each run's Merkle frontier as of the last one."""

from __future__ import annotations

from collections.abc import Mapping

from fednode.errors import Damaged
from fednode.store.database import Session
from fednode.tlog.frontier import Frontier

_NUMBER = "(SELECT number FROM lineages WHERE name = ?)"


class CensusTables:
    def __init__(self, session: Session) -> None:
        self._session = session

    def record(self, digest: bytes) -> bytes:
        row = self._session.one("SELECT record FROM census_records WHERE digest = ?", (digest,))
        if row is None:
            raise Damaged(f"the census record {digest.hex()} is missing")
        return bytes(row[0])

    def frontier(self, lineage: str) -> Frontier:
        sql = f"SELECT frontier FROM census_runs WHERE lineage = {_NUMBER}"
        row = self._session.one(sql, (lineage,))
        return Frontier() if row is None else Frontier.from_bytes(row[0])

    def save(self, records: Mapping[bytes, bytes], frontiers: Mapping[str, Frontier]) -> None:
        self._session.run_many(
            "INSERT INTO census_records VALUES (?, ?) ON CONFLICT DO NOTHING", records.items()
        )
        self._session.run_many(
            f"INSERT INTO census_runs VALUES ({_NUMBER}, ?) "
            "ON CONFLICT (lineage) DO UPDATE SET frontier = excluded.frontier",
            ((lineage, frontier.to_bytes()) for lineage, frontier in frontiers.items()),
        )
