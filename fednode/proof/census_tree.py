"""The census as it is hashed and stored: a tree of directories, each a compact binary trie.

Invariant: a record is stored under its digest and never changed, so old roots stay provable.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from fednode.errors import Malformed
from fednode.graph.hashing import u64

EMPTY = bytes(32)
KEY_BITS = 256

_RUN = b"fednode/v1/census/run\0"
_DIRECTORY = b"fednode/v1/census/directory\0"
_ENTRY = b"fednode/v1/census/entry\0"
_BRANCH = b"fednode/v1/census/branch\0"

CensusReader = Callable[[bytes], bytes]
Path = tuple[str, ...]


class RunSummary(NamedTuple):
    count: int  # type: ignore[assignment]
    # RFC 6962, over the run's ids in the order of `seq`.
    root: bytes


class Directory(NamedTuple):
    run: RunSummary | None
    children: bytes


class Entry(NamedTuple):
    segment: str
    directory: bytes


class Branch(NamedTuple):
    left: bytes
    right: bytes


def key_of(segment: str) -> bytes:
    return sha256(segment.encode()).digest()


def bit(key: bytes, depth: int) -> int:
    return key[depth >> 3] >> (7 - (depth & 7)) & 1


def run_digest(run: RunSummary | None) -> bytes:
    return EMPTY if run is None else sha256(_RUN + u64(run.count) + run.root).digest()


def directory_digest(run: bytes, children: bytes) -> bytes:
    return EMPTY if run == children == EMPTY else sha256(_DIRECTORY + run + children).digest()


def entry_digest(key: bytes, directory: bytes) -> bytes:
    return sha256(_ENTRY + key + directory).digest()


def branch_digest(left: bytes, right: bytes) -> bytes:
    return sha256(_BRANCH + left + right).digest()


class Tree:
    """Reads stored records, and collects in `written` those that a change adds."""

    def __init__(self, read: CensusReader) -> None:
        self._read = read
        self._known: dict[bytes, Directory | Entry | Branch] = {}
        self.written: dict[bytes, bytes] = {}

    def directory(self, digest: bytes) -> Directory:
        found = Directory(None, EMPTY) if digest == EMPTY else self._load(digest)
        if not isinstance(found, Directory):
            raise _damaged(digest)
        return found

    def descend(self, trie: bytes, key: bytes) -> tuple[list[bytes], Entry | None]:
        """The siblings along a key's path, and the entry at its end, whatever its key."""
        siblings: list[bytes] = []
        while isinstance(node := self._trie_node(trie), Branch):
            side = bit(key, len(siblings))
            siblings.append(node[1 - side])
            trie = node[side]
        return siblings, node

    def runs(self, digest: bytes, name: str) -> Iterator[tuple[str, RunSummary]]:
        directory = self.directory(digest)
        if directory.run is not None:
            yield name, directory.run
        pending = [directory.children]
        while pending:
            node = self._trie_node(pending.pop())
            if isinstance(node, Branch):
                pending += node
            elif node is not None:
                yield from self.runs(node.directory, f"{name}/{node.segment}")

    def with_runs(self, digest: bytes, runs: Mapping[Path, RunSummary]) -> bytes:
        if not runs:
            return digest
        old = self.directory(digest)
        below: dict[str, dict[Path, RunSummary]] = {}
        for path, summary in runs.items():
            if path:
                below.setdefault(path[0], {})[path[1:]] = summary
        entries = []
        for segment, changes in below.items():
            key = key_of(segment)
            _, held = self.descend(old.children, key)
            before = held.directory if held is not None and held.segment == segment else EMPTY
            entries.append((key, self._put(Entry(segment, self.with_runs(before, changes)))))
        children = self._with_entries(old.children, sorted(entries), 0)
        return self._put(Directory(runs.get((), old.run), children))

    def _with_entries(
        self, trie: bytes, entries: Sequence[tuple[bytes, bytes]], depth: int
    ) -> bytes:
        """`entries` are sorted pairs of key and digest, whose keys share `depth` bits."""
        if not entries:
            return trie
        node = self._trie_node(trie)
        if not isinstance(node, Branch):
            if node is not None:
                entries = sorted({key_of(node.segment): trie, **dict(entries)}.items())
            if len(entries) == 1:
                return entries[0][1]
            node = Branch(EMPTY, EMPTY)
        middle = bisect_left(entries, 1, key=lambda entry: bit(entry[0], depth))
        left = self._with_entries(node.left, entries[:middle], depth + 1)
        right = self._with_entries(node.right, entries[middle:], depth + 1)
        return self._put(Branch(left, right))

    def _trie_node(self, digest: bytes) -> Entry | Branch | None:
        found = None if digest == EMPTY else self._load(digest)
        if isinstance(found, Directory):
            raise _damaged(digest)
        return found

    def _load(self, digest: bytes) -> Directory | Entry | Branch:
        if digest not in self._known:
            # Unchecked, a damaged record would have the owner sign a false census.
            record = _decode(self._read(digest))
            if record is None or _digest(record) != digest:
                raise _damaged(digest)
            self._known[digest] = record
        return self._known[digest]

    def _put(self, record: Directory | Entry | Branch) -> bytes:
        digest = _digest(record)
        if digest not in self._known:
            self.written[digest] = _encode(record)
        return digest


def _digest(record: Directory | Entry | Branch) -> bytes:
    if isinstance(record, Branch):
        return branch_digest(*record)
    if isinstance(record, Entry):
        return entry_digest(key_of(record.segment), record.directory)
    return directory_digest(run_digest(record.run), record.children)


def _encode(record: Directory | Entry | Branch) -> bytes:
    if isinstance(record, Branch):
        return b"B" + record.left + record.right
    if isinstance(record, Entry):
        return b"E" + record.directory + record.segment.encode()
    run = b"" if record.run is None else u64(record.run.count) + record.run.root
    return b"D" + record.children + run


def _decode(data: bytes) -> Directory | Entry | Branch | None:
    tag, first, rest = data[:1], data[1:33], data[33:]
    if tag == b"B":
        return Branch(first, rest)
    if tag == b"E" and rest.isascii():
        return Entry(rest.decode(), first)
    if tag == b"D":
        run = RunSummary(int.from_bytes(rest[:8], "big"), rest[8:]) if rest else None
        return Directory(run, first)
    return None


def _damaged(digest: bytes) -> Malformed:
    return Malformed(
        f"the stored census record {digest.hex()} is damaged",
        remedy="Check the disk's health, and restore the store from a backup.",
    )
