"""Signed heads: anchors of any log, and what this peer has seen and cosigned of the others."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from fednode.store.database import Session
from fednode.store.schema import SIGHTINGS, Meta


class Watch(NamedTuple):
    """Notes, or empty. `cosigned` is never ahead of `seen`, and both lie on one history."""

    seen: bytes = b""
    cosigned: bytes = b""
    # A head that the owner signed and has not shown to lie on that history.
    disputed: bytes = b""


class Sighting(NamedTuple):
    """At that time, in Unix seconds, a log was first seen beyond the sightings before this one."""

    size: int
    seconds: int
    # Of the log keys that signed the head, in hex, with spaces between.
    key_ids: str
    # False where the time is not true of every size that this stands for.
    is_first_sight: bool = True
    # The head lies on the one history that this peer has accepted.
    is_proven: bool = False
    # Until then, the signed head, for its owner to prove.
    note: str = ""


class Heads:
    def __init__(self, session: Session) -> None:
        self._session = session

    def anchors(self) -> list[bytes]:
        return [row[0] for row in self._session.all("SELECT note FROM anchors ORDER BY size")]

    def put_anchor(self, origin: str, size: int, note: bytes) -> None:
        self._session.run(
            "INSERT INTO anchors VALUES (?, ?, ?) "
            "ON CONFLICT (origin, size) DO UPDATE SET note = excluded.note",
            (origin, size, note),
        )

    def keep_only_anchors(self, origin: str, sizes: tuple[int, int]) -> None:
        sql = "DELETE FROM anchors WHERE origin = ? AND size NOT IN (?, ?)"
        self._session.run(sql, (origin, *sizes))

    def watches(self) -> dict[str, Watch]:
        rows = self._session.all("SELECT origin, seen, cosigned, disputed FROM watched_logs")
        return {row[0]: Watch(*row[1:]) for row in rows}

    def put_watch(self, origin: str, watch: Watch) -> None:
        self._session.run(
            "INSERT INTO watched_logs VALUES (?, ?, ?, ?) ON CONFLICT (origin) DO UPDATE SET "
            "seen = excluded.seen, cosigned = excluded.cosigned, disputed = excluded.disputed",
            (origin, *watch),
        )

    def sightings(self, origin: str) -> list[Sighting]:
        stored = Meta(self._session).get(SIGHTINGS + origin) or "[]"
        return [Sighting(*one) for one in json.loads(stored)]

    def put_sightings(self, origin: str, sightings: Sequence[Sighting]) -> None:
        Meta(self._session).set(SIGHTINGS + origin, json.dumps(sightings))

    def forks(self) -> dict[str, bytes]:
        return dict(self._session.all("SELECT origin, proof FROM forks"))

    def put_fork(self, origin: str, proof: bytes) -> None:
        self._session.run(
            "INSERT INTO forks VALUES (?, ?) "
            "ON CONFLICT (origin) DO UPDATE SET proof = excluded.proof",
            (origin, proof),
        )
