"""Tables about logs: this one's Merkle tree, censuses and timestamps, and any log's heads."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from fednode.errors import Damaged
from fednode.graph.hashing import Algorithm
from fednode.store.schema import SIGHTINGS, Meta
from fednode.store.sql.database import Session
from fednode.store.tables.nodes import read_id
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import HASH_BYTES, SubtreeReader, leaf_hash, root_of

# The name under which a served peer reports on its authority.
SINK = "timestamps"
LOWEST_STORED_LEVEL = 4
_BLOCK = 1 << LOWEST_STORED_LEVEL
_NUMBER = "(SELECT number FROM lineages WHERE name = ?)"


class TreeHashes:
    """The Merkle tree. The lowest levels are recomputed from ids, which saves most rows."""

    def __init__(self, session: Session, algorithm: Algorithm) -> None:
        self._session = session
        self._algorithm = algorithm
        # A committed hash never changes, and each proof shares most of its path with the last.
        self._stored = lru_cache(maxsize=1024)(self._read_stored)

    def forget(self) -> None:
        """After a rollback."""
        self._stored.cache_clear()

    def ids(self, start: int, end: int) -> list[bytes]:
        sql = (
            "SELECT position, short_id, header FROM nodes "
            "WHERE position >= ? AND position < ? ORDER BY position"
        )
        return [read_id(row, self._algorithm) for row in self._session.all(sql, (start, end))]

    def reader(self) -> SubtreeReader:
        """For one proof, or for several at one size: it remembers the blocks that it read."""
        blocks: dict[int, list[bytes]] = {}

        def read(level: int, index: int) -> bytes:
            if level >= LOWEST_STORED_LEVEL:
                return self._stored(level, index)
            block, offset = divmod(index << level, _BLOCK)
            if block not in blocks:
                if len(blocks) > 1024:
                    blocks.clear()
                ids = self.ids(block * _BLOCK, (block + 1) * _BLOCK)
                blocks[block] = [leaf_hash(id) for id in ids]
            leaves = blocks[block][offset : offset + (1 << level)]
            if len(leaves) != 1 << level:
                raise Damaged(f"an entry of the log near {index << level} is missing")
            return root_of(leaves)

        return read

    def _read_stored(self, level: int, index: int) -> bytes:
        row = self._session.one("SELECT hash FROM tree WHERE place = ?", (_place(level, index),))
        if row is None:
            raise Damaged(f"the tree's hash {index} at level {level} is missing")
        digest = bytes(row[0])[:HASH_BYTES]
        if tree_row(level, index, digest)[1] != row[0]:
            first = index << level
            raise Damaged(
                f"the tree's hash of entries {first} to {first + (1 << level) - 1} is damaged"
            )
        return digest


def tree_row(level: int, index: int, digest: bytes) -> tuple[int, bytes]:
    """With a checksum: new heads rest on these hashes, and a flipped one must not be signed."""
    place = _place(level, index)
    return place, digest + zlib.crc32(place.to_bytes(8) + digest).to_bytes(4)


def _place(level: int, index: int) -> int:
    """Rises in the order that subtrees are completed, so that each insert is an append."""
    return ((index + 1) << level) * 64 + level


class WatchedHeads(NamedTuple):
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
    """Signed heads: anchors of any log, and what this peer has seen and cosigned of the others."""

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

    def watches(self) -> dict[str, WatchedHeads]:
        rows = self._session.all("SELECT origin, seen, cosigned, disputed FROM watched_logs")
        return {row[0]: WatchedHeads(*row[1:]) for row in rows}

    def put_watch(self, origin: str, watch: WatchedHeads) -> None:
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


class CensusTables:
    """The records of every census, and each run's Merkle frontier as of the last one."""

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


class Timestamps:
    """An authority's RFC 3161 responses, each over one of this partition's anchors."""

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
