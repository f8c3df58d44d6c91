"""The census: an authenticated map from each lineage of a partition to its count and root.

Invariant: for one root and one lineage, `check` accepts at most one proof, whoever built
the tree. So an owner cannot give two auditors two lists.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from fednode.errors import BadProof, InvalidInput
from fednode.graph.names import check_lineage, is_under
from fednode.graph.validate import MAX_COUNT
from fednode.proof.census_tree import (
    EMPTY,
    KEY_BITS,
    CensusReader,
    Path,
    RunSummary,
    Tree,
    bit,
    branch_digest,
    directory_digest,
    entry_digest,
    key_of,
    run_digest,
)
from fednode.v1 import bundle_pb2 as pb

__all__ = ["EMPTY_CENSUS", "CensusReader", "RunSummary", "check", "narrowed", "prove", "update"]

EMPTY_CENSUS = EMPTY


def update(
    read: CensusReader, root: bytes, partition: str, runs: Mapping[str, RunSummary]
) -> tuple[bytes, dict[bytes, bytes]]:
    """The new root, and the records to store. An earlier root may have stored some already."""
    tree = Tree(read)
    return tree.with_runs(root, _by_path(runs, partition)), tree.written


def prove(read: CensusReader, root: bytes, partition: str, lineage: str) -> pb.CensusProof:
    """A lineage above the partition's prefix asks for all of the partition."""
    if is_under(partition, lineage):
        lineage = partition
    tree = Tree(read)
    proof = pb.CensusProof(lineage=lineage)
    digest = root
    for segment in _path(lineage, partition):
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


def check(proof: pb.CensusProof, root: bytes, partition: str) -> dict[str, RunSummary]:
    """Every run at or under `proof.lineage`."""
    names = [run.lineage for run in proof.runs]
    _require(all(a < b for a, b in pairwise(names)), "lists runs out of order, or twice")
    runs = {run.lineage: RunSummary(run.count, run.root) for run in proof.runs}
    try:
        path = _path(proof.lineage, partition)
        listed = _by_path(runs, proof.lineage)
    except InvalidInput as error:
        raise BadProof(f"a census proof is wrong: {error}") from None
    # Only an absent name ends the path early.
    depth = len(proof.levels)
    _require(depth == len(path) if runs else depth <= len(path), "has the wrong number of levels")
    nothing_stored: dict[bytes, bytes] = {}
    digest = Tree(nothing_stored.__getitem__).with_runs(EMPTY, listed)
    for level, segment in zip(proof.levels[::-1], path[:depth][::-1], strict=True):
        digest = _directory_above(level, key_of(segment), digest)
    _require(digest == root, "does not lead to the census's root")
    return runs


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


def _by_path(runs: Mapping[str, RunSummary], top: str) -> dict[Path, RunSummary]:
    for lineage, (count, root) in runs.items():
        if not 0 < count <= MAX_COUNT or len(root) != 32:
            raise InvalidInput(f"the run {lineage!r:.200} needs a count above 0 and a 32-byte root")
    return {_path(lineage, top): summary for lineage, summary in runs.items()}


def _path(lineage: str, top: str) -> Path:
    if not is_under(check_lineage(lineage), top):
        raise InvalidInput(f"{lineage} is not under {top}")
    return tuple(lineage[len(top) :].split("/")[1:])


def _is_digest(value: bytes) -> bool:
    return len(value) == 32 and value != EMPTY


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise BadProof(f"a census proof {fault}")
