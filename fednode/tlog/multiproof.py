"""One inclusion proof for many entries.

It holds the root of each largest subtree that has none of the entries, from left to right.
So a set of entries has exactly one proof, and the whole tree needs no hashes at all.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from fednode.errors import BadProof
from fednode.tlog.merkle import (
    check_hashes,
    check_index,
    cut,
    node_hash,
)


def verify_multi(
    leaves: Mapping[int, bytes], size: int, proof: Sequence[bytes], root: bytes
) -> None:
    if rebuilt_root(leaves, size, proof, None) != root:
        raise BadProof(f"the proof does not place these entries in the tree of size {size}")


def rebuilt_root(
    leaves: Mapping[int, bytes],
    size: int,
    proof: Sequence[bytes],
    roots: dict[tuple[int, int], bytes] | None,
) -> bytes:
    """The tree's root. `roots` collects that of each subtree on the way."""
    chosen = chosen_indexes(leaves, size)
    check_hashes(leaves.values())
    check_hashes(proof)
    unused = iter(proof)

    def rebuild(lo: int, hi: int, first: int, end: int) -> bytes:
        if first == end:
            given = next(unused, None)
            if given is None:
                raise BadProof("the inclusion proof has too few hashes")
            return given
        if hi - lo == 1:
            return leaves[lo]
        middle = cut(lo, hi)
        split = bisect_left(chosen, middle, first, end)
        left, right = rebuild(lo, middle, first, split), rebuild(middle, hi, split, end)
        if roots is not None:
            roots[lo, middle], roots[middle, hi] = left, right
        return node_hash(left, right)

    reached = rebuild(0, size, 0, len(chosen))
    if next(unused, None) is not None:
        raise BadProof("the inclusion proof has too many hashes")
    return reached


def chosen_indexes(indexes: Iterable[int], size: int) -> list[int]:
    chosen = sorted(set(indexes))
    if not chosen:
        raise BadProof("an inclusion proof needs at least one entry")
    check_index(chosen[0], size)
    check_index(chosen[-1], size)
    return chosen
