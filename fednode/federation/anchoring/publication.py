"""A log as static files, under `<location>/<origin>/`, so that no two logs share a name.

Invariant: the checkpoint is written last, and only over one that it extends. A tile is checked
against the signed root before it is written, and is never overwritten.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from fednode.errors import BadFile, BadProof, Damaged, Malformed, NotFound, Overloaded
from fednode.store.blobs.folder import FolderObjects
from fednode.store.blobs.objects import Objects
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import SubtreeReader, leaf_hash, range_root
from fednode.tlog.note import Note
from fednode.tlog.tiles import CHECKPOINT, Tile, TiledTree, hash_tile, new_tiles, pack_entries

_RACES = 5
_ELSEWHERE = "Keep those files, and find out who wrote them. Meanwhile, publish to another place."


@dataclass(frozen=True)
class LogReader:
    size: Callable[[], int]
    entries: Callable[[int, int], list[bytes]]
    read: SubtreeReader


def publish(note: Note, log: LogReader, objects: Objects) -> int:
    """Returns the published size, which is larger if another writer of this log was ahead."""
    head = Checkpoint.parse(note.text)
    name = f"{head.origin}/{CHECKPOINT}"
    for _ in range(_RACES):
        held = objects.get(name)
        old_size = 0
        if held is not None:
            published, old_size = _ours(held, head.origin, log, f"{objects.location}/{name}")
            if old_size > head.size or (old_size == head.size and not _adds(note, published)):
                return old_size
        _put_tiles(head, old_size, log, objects)
        if objects.publish(name, note.to_bytes(), replacing=held):
            return head.size
    raise Overloaded(f"another writer keeps changing {objects.location}/{name}")


def published_tree(head: Checkpoint, objects: Objects) -> SubtreeReader:
    """`objects` is a location that was published to, or the folder of this one log."""
    folders = [f"{head.origin}/", ""]
    size = 0
    for folder in folders:
        held = objects.get(folder + CHECKPOINT)
        if held is None:
            continue
        folders = [folder]
        try:
            published = Checkpoint.parse(Note.parse(held).text)
        except Malformed:
            break  # It only hints at which tiles there are.
        if published.origin != head.origin:
            raise NotFound(f"{objects.location} contains another log than {head.origin}")
        size = published.size
        break
    else:
        # Only a directory shows that it exists while it holds nothing.
        if not isinstance(objects, FolderObjects):
            raise BadFile(
                f"{objects.location} has no readable checkpoint of {head.origin}",
                remedy="Name where the log is published, and check that you may read there.",
            )

    def fetch(tile: Tile) -> bytes | None:
        found = (objects.get(folder + tile.path) for folder in folders)
        return next((data for data in found if data is not None), None)

    return TiledTree(head, fetch, size).read


def _ours(held: bytes, origin: str, log: LogReader, place: str) -> tuple[Note, int]:
    try:
        note = Note.parse(held)
        head = Checkpoint.parse(note.text)
    except Malformed as error:
        raise BadFile(f"{place} is not a checkpoint: {error}", remedy=_ELSEWHERE) from None
    if head.origin != origin:
        raise BadFile(f"{place} is of another log, {head.origin!r:.200}", remedy=_ELSEWHERE)
    if head.size > log.size() or range_root(0, head.size, log.read) != head.root:
        raise BadFile(
            f"{place} has a history of size {head.size:,} that this log does not contain",
            remedy=_ELSEWHERE,
        )
    return note, head.size


def _adds(note: Note, published: Note) -> bool:
    ours, theirs = ({(line.name, line.key_id) for line in one.lines} for one in (note, published))
    return set(note.lines) != set(published.lines) and not ours < theirs


def _put_tiles(head: Checkpoint, old_size: int, log: LogReader, objects: Objects) -> None:
    @lru_cache(maxsize=4)
    def entries(tile: Tile) -> list[bytes]:
        return log.entries(tile.start, tile.start + tile.width)

    def build(tile: Tile) -> bytes:
        return hash_tile(tile, log.read) if tile.level else b"".join(map(leaf_hash, entries(tile)))

    def put(path: str, data: bytes) -> None:
        name = f"{head.origin}/{path}"
        if not objects.publish(name, data) and objects.get(name) != data:
            raise BadFile(f"{objects.location}/{name} is not this log's", remedy=_ELSEWHERE)

    tree = TiledTree(head, build)
    for tile in new_tiles(old_size, head.size):
        try:
            hashes = tree.hashes(tile)
        except BadProof as error:
            raise Damaged(f"the stored log does not match its anchor: {error}") from None
        if tile.level == 0:
            if list(map(leaf_hash, entries(tile))) != hashes:
                raise Damaged(f"the stored entries near {tile.start} do not match their anchor")
            put(tile.entries_path, pack_entries(entries(tile)))
        put(tile.path, b"".join(hashes))
