"""The owner's side of a census: its stored tree, and the proofs that `census_proofs` checks.

Invariant: a record is stored under its digest and never changed, so old roots stay provable.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fednode.errors import Malformed
from fednode.graph.hashing import u64
from fednode.graph.names import is_under
from fednode.proof.trusted_core.census_proofs import (
    EMPTY,
    Path,
    RunSummary,
    bit,
    branch_digest,
    by_path,
    directory_digest,
    entry_digest,
    key_of,
    path_of,
    run_digest,
)
from fednode.v1 import bundle_pb2 as pb

EMPTY_CENSUS = EMPTY

CensusReader = Callable[[bytes], bytes]


def update(
    read: CensusReader, root: bytes, partition: str, runs: Mapping[str, RunSummary]
) -> tuple[bytes, dict[bytes, bytes]]:
    """The new root, and the records to store. An earlier root may have stored some already."""
    tree = _Tree(read)
    return tree.with_runs(root, by_path(runs, partition)), tree.written


def prove(read: CensusReader, root: bytes, partition: str, lineage: str) -> pb.CensusProof:
    """A lineage above the partition's prefix asks for all of the partition."""
    if is_under(partition, lineage):
        lineage = partition
    tree = _Tree(read)
    proof = pb.CensusProof(lineage=lineage)
    digest = root
    for segment in path_of(lineage, partition):
        if digest == EMPTY:
            break
        directory = tree.directory(digest)
        siblings, entry = tree.descend(directory.children, key_of(segment))
        run = b"" if directory.run is None else run_digest(directory.run)
        level = proof.levels.add(run=run, siblings=siblings)
        digest = EMPTY
        if entry is not None and entry.segment == segment:
            digest = entry.directory
        elif entry is not None:
            level.other_key, level.other_value = key_of(entry.segment), entry.directory
    for name, summary in sorted(tree.runs(digest, lineage)):
        proof.runs.add(lineage=name, count=summary.count, root=summary.root)
    return proof


def narrowed(proof: pb.CensusProof, lineage: str) -> pb.CensusProof:
    """From a checked proof, the one for a lineage under it. Its runs give all that lies below."""
    runs = {run.lineage: RunSummary(run.count, run.root) for run in proof.runs}
    nothing_stored: dict[bytes, bytes] = {}
    top, records = update(nothing_stored.__getitem__, EMPTY, proof.lineage, runs)
    below = prove(records.__getitem__, top, proof.lineage, lineage)
    return pb.CensusProof(lineage=lineage, levels=[*proof.levels, *below.levels], runs=below.runs)


class _Directory(NamedTuple):
    run: RunSummary | None
    children: bytes


class _Entry(NamedTuple):
    segment: str
    directory: bytes


class _Branch(NamedTuple):
    left: bytes
    right: bytes


class _Tree:
    """Reads stored records, and collects in `written` those that a change adds."""

    def __init__(self, read: CensusReader) -> None:
        self._read = read
        self._known: dict[bytes, _Directory | _Entry | _Branch] = {}
        self.written: dict[bytes, bytes] = {}

    def directory(self, digest: bytes) -> _Directory:
        found = _Directory(None, EMPTY) if digest == EMPTY else self._load(digest)
        if not isinstance(found, _Directory):
            raise _damaged(digest)
        return found

    def descend(self, trie: bytes, key: bytes) -> tuple[list[bytes], _Entry | None]:
        """The siblings along a key's path, and the entry at its end, whatever its key."""
        siblings: list[bytes] = []
        while isinstance(node := self._trie_node(trie), _Branch):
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
            if isinstance(node, _Branch):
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
            entries.append((key, self._put(_Entry(segment, self.with_runs(before, changes)))))
        children = self._with_entries(old.children, sorted(entries), 0)
        return self._put(_Directory(runs.get((), old.run), children))

    def _with_entries(
        self, trie: bytes, entries: Sequence[tuple[bytes, bytes]], depth: int
    ) -> bytes:
        """`entries` are sorted pairs of key and digest, whose keys share `depth` bits."""
        if not entries:
            return trie
        node = self._trie_node(trie)
        if not isinstance(node, _Branch):
            if node is not None:
                entries = sorted({key_of(node.segment): trie, **dict(entries)}.items())
            if len(entries) == 1:
                return entries[0][1]
            node = _Branch(EMPTY, EMPTY)
        middle = bisect_left(entries, 1, key=lambda entry: bit(entry[0], depth))
        left = self._with_entries(node.left, entries[:middle], depth + 1)
        right = self._with_entries(node.right, entries[middle:], depth + 1)
        return self._put(_Branch(left, right))

    def _trie_node(self, digest: bytes) -> _Entry | _Branch | None:
        found = None if digest == EMPTY else self._load(digest)
        if isinstance(found, _Directory):
            raise _damaged(digest)
        return found

    def _load(self, digest: bytes) -> _Directory | _Entry | _Branch:
        if digest not in self._known:
            # Unchecked, a damaged record would have the owner sign a false census.
            record = _decode(self._read(digest))
            if record is None or _digest(record) != digest:
                raise _damaged(digest)
            self._known[digest] = record
        return self._known[digest]

    def _put(self, record: _Directory | _Entry | _Branch) -> bytes:
        digest = _digest(record)
        if digest not in self._known:
            self.written[digest] = _encode(record)
        return digest


def _digest(record: _Directory | _Entry | _Branch) -> bytes:
    if isinstance(record, _Branch):
        return branch_digest(*record)
    if isinstance(record, _Entry):
        return entry_digest(key_of(record.segment), record.directory)
    return directory_digest(run_digest(record.run), record.children)


def _encode(record: _Directory | _Entry | _Branch) -> bytes:
    if isinstance(record, _Branch):
        return b"B" + record.left + record.right
    if isinstance(record, _Entry):
        return b"E" + record.directory + record.segment.encode()
    run = b"" if record.run is None else u64(record.run.count) + record.run.root
    return b"D" + record.children + run


def _decode(data: bytes) -> _Directory | _Entry | _Branch | None:
    tag, first, rest = data[:1], data[1:33], data[33:]
    if tag == b"B":
        return _Branch(first, rest)
    if tag == b"E" and rest.isascii():
        return _Entry(rest.decode(), first)
    if tag == b"D":
        run = RunSummary(int.from_bytes(rest[:8], "big"), rest[8:]) if rest else None
        return _Directory(run, first)
    return None


def _damaged(digest: bytes) -> Malformed:
    return Malformed(
        f"the stored census record {digest.hex()} is damaged",
        remedy="Check the disk's health, and restore the store from a backup.",
    )
