"""One inclusion proof for many entries.

It holds the root of each largest subtree that has none of the entries, from left to right.
So a set of entries has exactly one proof, and the whole tree needs no hashes at all.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fednode.errors import BadProof
from fednode.tlog.merkle import (
    SubtreeReader,
    check_hashes,
    check_index,
    cut,
    node_hash,
    range_root,
)


class _Gap(NamedTuple):
    """A largest subtree with no chosen entry."""

    lo: int
    hi: int
    # Steps below the root, and a chosen entry in the sibling subtree.
    depth: int
    neighbour: int


def multi_proof(indexes: Iterable[int], size: int, read: SubtreeReader) -> list[bytes]:
    return [range_root(gap.lo, gap.hi, read) for gap in _gaps(_chosen(indexes, size), size)]


def multi_from_inclusions(paths: Mapping[int, Sequence[bytes]], size: int) -> list[bytes]:
    """Merges inclusion proofs for one size, for a holder that does not have the tree."""
    chosen = _chosen(paths, size)
    for index in chosen:
        if len(paths[index]) != _depth_of(index, size):
            raise BadProof(f"the proof for entry {index} is not for a tree of size {size}")
    return [paths[gap.neighbour][-gap.depth] for gap in _gaps(chosen, size)]


def verify_multi(
    leaves: Mapping[int, bytes], size: int, proof: Sequence[bytes], root: bytes
) -> None:
    if _rebuilt(leaves, size, proof, None) != root:
        raise BadProof(f"the proof does not place these entries in the tree of size {size}")


def narrowed_multi(
    leaves: Mapping[int, bytes], size: int, proof: Sequence[bytes], kept: Iterable[int]
) -> list[bytes]:
    """The proof for some of a proof's entries, for a holder that does not have the tree."""
    chosen = _chosen(kept, size)
    if not all(index in leaves for index in chosen):
        raise BadProof("a proof cannot be narrowed to an entry that it does not hold")
    roots: dict[tuple[int, int], bytes] = {}
    _rebuilt(leaves, size, proof, roots)
    return [roots[gap.lo, gap.hi] for gap in _gaps(chosen, size)]


def _rebuilt(
    leaves: Mapping[int, bytes],
    size: int,
    proof: Sequence[bytes],
    roots: dict[tuple[int, int], bytes] | None,
) -> bytes:
    """The tree's root. `roots` collects that of each subtree on the way."""
    chosen = _chosen(leaves, size)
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


def _chosen(indexes: Iterable[int], size: int) -> list[int]:
    chosen = sorted(set(indexes))
    if not chosen:
        raise BadProof("an inclusion proof needs at least one entry")
    check_index(chosen[0], size)
    check_index(chosen[-1], size)
    return chosen


def _gaps(chosen: Sequence[int], size: int) -> list[_Gap]:
    gaps = []

    def descend(lo: int, hi: int, first: int, end: int, depth: int) -> None:
        if end - first == hi - lo:
            return
        middle = cut(lo, hi)
        split = bisect_left(chosen, middle, first, end)
        if split == first:
            gaps.append(_Gap(lo, middle, depth, chosen[first]))
        else:
            descend(lo, middle, first, split, depth + 1)
        if split == end:
            gaps.append(_Gap(middle, hi, depth, chosen[first]))
        else:
            descend(middle, hi, split, end, depth + 1)

    descend(0, size, 0, len(chosen), 1)
    return gaps


def _depth_of(index: int, size: int) -> int:
    """Every level below the fork from the last entry's path has a sibling; above, left ones do."""
    below_fork = (index ^ (size - 1)).bit_length()
    return below_fork + (index >> below_fork).bit_count()
