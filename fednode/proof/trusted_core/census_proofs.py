"""Checks a proof from a census: an authenticated map from each lineage to its count and root.

The map is a tree of directories, each a compact binary trie.
Invariant: for one root and one lineage, `check_census` accepts at most one proof, whoever built
the tree. So an owner cannot give two auditors two lists.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

from fednode.errors import BadProof, InvalidInput
from fednode.graph.hashing import u64
from fednode.graph.names import check_lineage, is_under
from fednode.graph.validate import MAX_COUNT
from fednode.v1 import bundle_pb2 as pb

EMPTY = bytes(32)
KEY_BITS = 256

_RUN = b"fednode/v1/census/run\0"
_DIRECTORY = b"fednode/v1/census/directory\0"
_ENTRY = b"fednode/v1/census/entry\0"
_BRANCH = b"fednode/v1/census/branch\0"
Path = tuple[str, ...]


class RunSummary(NamedTuple):
    count: int  # type: ignore[assignment]
    # RFC 6962, over the run's ids in the order of `seq`.
    root: bytes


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


def check_census(proof: pb.CensusProof, root: bytes, partition: str) -> dict[str, RunSummary]:
    """Every run at or under `proof.lineage`."""
    names = [run.lineage for run in proof.runs]
    _require(all(a < b for a, b in pairwise(names)), "lists runs out of order, or twice")
    runs = {run.lineage: RunSummary(run.count, run.root) for run in proof.runs}
    try:
        path = path_of(proof.lineage, partition)
        listed = by_path(runs, proof.lineage)
    except InvalidInput as error:
        raise BadProof(f"a census proof is wrong: {error}") from None
    # Only an absent name ends the path early.
    depth = len(proof.levels)
    _require(depth == len(path) if runs else depth <= len(path), "has the wrong number of levels")
    digest = _directory_of(listed)
    for level, segment in zip(proof.levels[::-1], path[:depth][::-1], strict=True):
        digest = _directory_above(level, key_of(segment), digest)
    _require(digest == root, "does not lead to the census's root")
    return runs


def _directory_of(runs: Mapping[Path, RunSummary]) -> bytes:
    """The digest of the directory that has exactly these runs."""
    below: dict[bytes, dict[Path, RunSummary]] = {}
    for path, summary in runs.items():
        if path:
            below.setdefault(key_of(path[0]), {})[path[1:]] = summary
    entries = [(key, entry_digest(key, _directory_of(below[key]))) for key in sorted(below)]
    return directory_digest(run_digest(runs.get(())), _trie_of(entries, 0))


def _trie_of(entries: Sequence[tuple[bytes, bytes]], depth: int) -> bytes:
    """`entries` are sorted pairs of key and digest, whose keys share `depth` bits."""
    if len(entries) < 2:
        return entries[0][1] if entries else EMPTY
    middle = bisect_left(entries, 1, key=lambda entry: bit(entry[0], depth))
    left, right = _trie_of(entries[:middle], depth + 1), _trie_of(entries[middle:], depth + 1)
    return branch_digest(left, right)


def _directory_above(level: pb.CensusLevel, key: bytes, directory: bytes) -> bytes:
    siblings = level.siblings
    _require(
        len(siblings) <= KEY_BITS and all(len(sibling) == 32 for sibling in siblings),
        "has a sibling of the wrong length, or too many",
    )
    _require(not siblings or siblings[-1] != EMPTY, "pushes a lone entry down")
    _require(not level.run or _is_digest(level.run), "spells out an absent run")
    if level.other_key or level.other_value:
        other = level.other_key
        _require(
            directory == EMPTY
            and len(other) == 32
            and other != key
            and _is_digest(level.other_value)
            and all(bit(other, depth) == bit(key, depth) for depth in range(len(siblings))),
            "shows an entry that does not sit in the absent name's place",
        )
        trie = entry_digest(other, level.other_value)
    else:
        trie = EMPTY if directory == EMPTY else entry_digest(key, directory)
    for depth in reversed(range(len(siblings))):
        sibling = siblings[depth]
        trie = branch_digest(sibling, trie) if bit(key, depth) else branch_digest(trie, sibling)
    above = directory_digest(level.run or EMPTY, trie)
    _require(above != EMPTY, "descends into a directory that is absent")
    return above


def by_path(runs: Mapping[str, RunSummary], top: str) -> dict[Path, RunSummary]:
    for lineage, (count, root) in runs.items():
        if not 0 < count <= MAX_COUNT or len(root) != 32:
            raise InvalidInput(f"the run {lineage!r:.200} needs a count above 0 and a 32-byte root")
    return {path_of(lineage, top): summary for lineage, summary in runs.items()}


def path_of(lineage: str, top: str) -> Path:
    if not is_under(check_lineage(lineage), top):
        raise InvalidInput(f"{lineage} is not under {top}")
    return tuple(lineage[len(top) :].split("/")[1:])


def _is_digest(value: bytes) -> bool:
    return len(value) == 32 and value != EMPTY


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise BadProof(f"a census proof {fault}")
