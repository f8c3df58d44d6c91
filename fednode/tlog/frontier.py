"""The right edge of a tree: all that appending to it and finding its root need.

Invariant: it holds one complete subtree for each set bit of the size, the largest first.
"""

from __future__ import annotations

from fednode.errors import Malformed
from fednode.tlog.merkle import EMPTY_ROOT, HASH_BYTES, MAX_SIZE, SubtreeReader, node_hash

_SIZE_BYTES = 8


class Frontier:
    __slots__ = ("_hashes", "size")

    def __init__(self) -> None:
        self.size = 0
        self._hashes: list[bytes] = []

    @classmethod
    def read(cls, size: int, read: SubtreeReader) -> Frontier:
        levels = [level for level in reversed(range(size.bit_length())) if size >> level & 1]
        return cls._of(size, [read(level, (size >> level) - 1) for level in levels])

    @classmethod
    def from_bytes(cls, data: bytes) -> Frontier:
        size = int.from_bytes(data[:_SIZE_BYTES], "big")
        if size > MAX_SIZE or len(data) != _SIZE_BYTES + HASH_BYTES * size.bit_count():
            raise Malformed("a stored tree edge does not match its size")
        starts = range(_SIZE_BYTES, len(data), HASH_BYTES)
        return cls._of(size, [data[start : start + HASH_BYTES] for start in starts])

    @classmethod
    def _of(cls, size: int, hashes: list[bytes]) -> Frontier:
        frontier = cls()
        frontier.size, frontier._hashes = size, hashes
        return frontier

    def append(self, leaf_hash: bytes) -> list[tuple[int, int, bytes]]:
        """Returns (level, index, hash) of each subtree that this leaf completes, from level 1."""
        completed = []
        level, index, subtree = 0, self.size, leaf_hash
        while index & 1:
            level, index = level + 1, index >> 1
            subtree = node_hash(self._hashes.pop(), subtree)
            completed.append((level, index, subtree))
        self._hashes.append(subtree)
        self.size += 1
        return completed

    def root(self) -> bytes:
        if not self._hashes:
            return EMPTY_ROOT
        root = self._hashes[-1]
        for left in reversed(self._hashes[:-1]):
            root = node_hash(left, root)
        return root

    def copy(self) -> Frontier:
        return self._of(self.size, self._hashes.copy())

    def to_bytes(self) -> bytes:
        return self.size.to_bytes(_SIZE_BYTES, "big") + b"".join(self._hashes)
