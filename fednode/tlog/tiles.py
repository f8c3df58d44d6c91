"""C2SP tiles: a tree cut into static files, each 256 hashes wide and eight levels high.

Invariant: `TiledTree` gives out no hash that it has not tied to the head's root.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from fednode.errors import BadProof, LimitExceeded, NotFound
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import HASH_BYTES, SubtreeReader, range_root, root_of

CHECKPOINT = "checkpoint"
HEIGHT = 8
WIDTH = 1 << HEIGHT

_MAX_ENTRY_BYTES = 0xFFFF
_CACHED_TILES = 256


class Tile(NamedTuple):
    level: int
    number: int
    width: int = WIDTH

    @classmethod
    def at(cls, level: int, number: int, size: int) -> Tile:
        """As wide as it is in a tree of that size, which may be 0."""
        return cls(level, number, max(0, min(WIDTH, (size >> HEIGHT * level) - number * WIDTH)))

    @property
    def start(self) -> int:
        """The index of its first hash, among those of its level."""
        return self.number * WIDTH

    @property
    def path(self) -> str:
        return f"tile/{self.level}/{self._name}"

    @property
    def entries_path(self) -> str:
        return f"tile/entries/{self._name}"

    @property
    def _name(self) -> str:
        groups = [group.zfill(3) for group in f"{self.number:,}".split(",")]
        name = "/".join([*(f"x{group}" for group in groups[:-1]), groups[-1]])
        return name if self.width == WIDTH else f"{name}.p/{self.width}"


def new_tiles(old_size: int, size: int) -> Iterator[Tile]:
    """Those that a tree of `size` has and one of `old_size` has not, lowest level first."""
    level = 0
    while (count := size >> HEIGHT * level) > (old_count := old_size >> HEIGHT * level):
        for number in range(old_count // WIDTH, -(-count // WIDTH)):
            yield Tile.at(level, number, size)
        level += 1


def hash_tile(tile: Tile, read: SubtreeReader) -> bytes:
    return b"".join(read(HEIGHT * tile.level, tile.start + at) for at in range(tile.width))


def pack_entries(entries: Iterable[bytes]) -> bytes:
    packed = bytearray()
    for entry in entries:
        if len(entry) > _MAX_ENTRY_BYTES:
            raise LimitExceeded(f"an entry of a tiled log has at most {_MAX_ENTRY_BYTES:,} bytes")
        packed += len(entry).to_bytes(2, "big") + entry
    return bytes(packed)


class TiledTree:
    """The tree under one head, from tiles that nobody vouches for.

    `fetch` gives None for a tile that is not there. A wider tile then serves: the one at
    `published_size`, which needs no trust, or the full one.
    """

    def __init__(
        self, head: Checkpoint, fetch: Callable[[Tile], bytes | None], published_size: int = 0
    ) -> None:
        self._head = head
        self._fetch = fetch
        self._published_size = published_size
        self._edge: dict[Tile, list[bytes]] = {}
        self._full: dict[Tile, list[bytes]] = {}

    def read(self, level: int, index: int) -> bytes:
        """A `SubtreeReader`. Raises NotFound for a missing tile, and BadProof for a false one."""
        return self._subtree(level, index, self.hashes)

    def hashes(self, tile: Tile) -> list[bytes]:
        if tile.width < WIDTH:
            return self._checked_edge()[tile]
        if tile not in self._full:
            hashes = self._load(tile)
            if root_of(hashes) != self.read(HEIGHT * (tile.level + 1), tile.number):
                raise BadProof(f"{tile.path} does not match the signed root")
            if len(self._full) >= _CACHED_TILES:
                self._full.clear()
            self._full[tile] = hashes
        return self._full[tile]

    def _checked_edge(self) -> dict[Tile, list[bytes]]:
        """The partial tiles. All their hashes go into the root, so one check covers them."""
        if not self._edge:
            size = self._head.size
            levels = range(-(-size.bit_length() // HEIGHT))
            last = (Tile.at(level, size >> HEIGHT * (level + 1), size) for level in levels)
            edge = {tile: self._load(tile) for tile in last if tile.width}
            root = range_root(0, size, partial(self._subtree, hashes=edge.__getitem__))
            if root != self._head.root:
                paths = ", ".join(tile.path for tile in edge)
                raise BadProof(f"the signed root is not the one that follows from {paths}")
            self._edge = edge
        return self._edge

    def _subtree(self, level: int, index: int, hashes: Callable[[Tile], list[bytes]]) -> bytes:
        if not 0 <= index < self._head.size >> level:
            raise BadProof(f"a tree of size {self._head.size} has no such subtree")
        tile_level, height = divmod(level, HEIGHT)
        number, offset = divmod(index << height, WIDTH)
        held = hashes(Tile.at(tile_level, number, self._head.size))
        return root_of(held[offset : offset + (1 << height)])

    def _load(self, tile: Tile) -> list[bytes]:
        published = Tile.at(tile.level, tile.number, self._published_size)
        for source in dict.fromkeys((tile, published, tile._replace(width=WIDTH))):
            data = self._fetch(source) if source.width >= tile.width else None
            if data is None:
                continue
            if len(data) != source.width * HASH_BYTES:
                raise BadProof(f"{source.path} does not hold {source.width} hashes")
            starts = range(0, tile.width * HASH_BYTES, HASH_BYTES)
            return [data[at : at + HASH_BYTES] for at in starts]
        raise NotFound(f"{tile.path} is missing")
