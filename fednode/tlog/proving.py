"""Builds the consistency proofs that `merkle` checks, and those that `multiproof` does."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fednode.errors import BadProof
from fednode.tlog.merkle import (
    SubtreeReader,
    consistency_siblings,
    cut,
    range_root,
)
from fednode.tlog.multiproof import chosen_indexes, rebuilt_root


def consistency_proof(old_size: int, new_size: int, read: SubtreeReader) -> list[bytes]:
    if old_size == 0 <= new_size:
        return []
    seed_lo, siblings = consistency_siblings(old_size, new_size)
    ranges = [(seed_lo, old_size), *siblings] if seed_lo else siblings
    return [range_root(lo, hi, read) for lo, hi in ranges]


class _Gap(NamedTuple):
    """A largest subtree with no chosen entry."""

    lo: int
    hi: int
    # Steps below the root, and a chosen entry in the sibling subtree.
    depth: int
    neighbour: int


def multi_proof(indexes: Iterable[int], size: int, read: SubtreeReader) -> list[bytes]:
    return [range_root(gap.lo, gap.hi, read) for gap in _gaps(chosen_indexes(indexes, size), size)]


def multi_from_inclusions(paths: Mapping[int, Sequence[bytes]], size: int) -> list[bytes]:
    """Merges inclusion proofs for one size, for a holder that does not have the tree."""
    chosen = chosen_indexes(paths, size)
    for index in chosen:
        if len(paths[index]) != _depth_of(index, size):
            raise BadProof(f"the proof for entry {index} is not for a tree of size {size}")
    return [paths[gap.neighbour][-gap.depth] for gap in _gaps(chosen, size)]


def narrowed_multi(
    leaves: Mapping[int, bytes], size: int, proof: Sequence[bytes], kept: Iterable[int]
) -> list[bytes]:
    """The proof for some of a proof's entries, for a holder that does not have the tree."""
    chosen = chosen_indexes(kept, size)
    if not all(index in leaves for index in chosen):
        raise BadProof("a proof cannot be narrowed to an entry that it does not cover")
    roots: dict[tuple[int, int], bytes] = {}
    rebuilt_root(leaves, size, proof, roots)
    return [roots[gap.lo, gap.hi] for gap in _gaps(chosen, size)]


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
