"""The inclusion proof of RFC 6962 for one entry. A bundle has a `multiproof` in its place."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.errors import BadProof
from fednode.tlog.merkle import (
    SubtreeReader,
    check_count,
    check_hashes,
    check_index,
    cut,
    node_hash,
    range_root,
)


def inclusion_proof(index: int, size: int, read: SubtreeReader) -> list[bytes]:
    return [range_root(lo, hi, read) for lo, hi in _inclusion_siblings(index, size)]


def verify_inclusion(
    leaf_hash: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> None:
    siblings = _inclusion_siblings(index, size)
    check_count(proof, len(siblings))
    check_hashes([leaf_hash, *proof])
    reached = leaf_hash
    for (lo, _), sibling in zip(siblings, proof, strict=True):
        reached = node_hash(reached, sibling) if lo > index else node_hash(sibling, reached)
    if reached != root:
        raise BadProof(f"the proof does not place entry {index} in the tree of size {size}")


def _inclusion_siblings(index: int, size: int) -> list[tuple[int, int]]:
    """The ranges beside the path to an entry, deepest first."""
    check_index(index, size)
    siblings = []
    lo, hi = 0, size
    while hi - lo > 1:
        middle = cut(lo, hi)
        if index < middle:
            siblings.append((middle, hi))
            hi = middle
        else:
            siblings.append((lo, middle))
            lo = middle
    return siblings[::-1]
