"""The stored Merkle tree. The lowest levels are recomputed from ids, which saves most rows."""

from __future__ import annotations

import zlib
from functools import lru_cache

from fednode.errors import Damaged
from fednode.graph.hashing import Algorithm
from fednode.store.database import Session
from fednode.store.nodes import read_id
from fednode.tlog.merkle import HASH_BYTES, SubtreeReader, leaf_hash, root_of

LOWEST_STORED_LEVEL = 4
_BLOCK = 1 << LOWEST_STORED_LEVEL


class Tree:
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
