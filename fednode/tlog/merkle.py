"""The Merkle tree of RFC 6962, and the check that one tree extends another.

A proof does not authenticate a size. Take the size and the root from one verified head.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

from fednode.errors import BadProof

HASH_BYTES = 32
MAX_SIZE = 2**63 - 1
EMPTY_ROOT = sha256(b"").digest()

# (level, index) -> the hash of the entries [index << level, (index + 1) << level).
SubtreeReader = Callable[[int, int], bytes]


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\0" + entry).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def cut(lo: int, hi: int) -> int:
    """Where a range of two or more entries divides into its two subtrees."""
    return lo + (1 << ((hi - lo - 1).bit_length() - 1))


def root_of(leaf_hashes: Sequence[bytes]) -> bytes:
    return range_root(0, len(leaf_hashes), memory_reader(leaf_hashes))


def memory_reader(leaf_hashes: Sequence[bytes]) -> SubtreeReader:
    levels = [list(leaf_hashes)]
    while len(below := levels[-1]) > 1:
        levels.append(list(map(node_hash, below[::2], below[1::2])))
    return lambda level, index: levels[level][index]


def range_root(lo: int, hi: int, read: SubtreeReader) -> bytes:
    if not 0 <= lo <= hi <= MAX_SIZE:
        raise BadProof(f"no tree has the range from {lo} to {hi}")
    width = hi - lo
    if width == 0:
        return EMPTY_ROOT
    level = width.bit_length() - 1
    if width == 1 << level and lo % width == 0:
        return read(level, lo >> level)
    middle = cut(lo, hi)
    return node_hash(range_root(lo, middle, read), range_root(middle, hi, read))


def verify_consistency(
    old_size: int, new_size: int, old_root: bytes, new_root: bytes, proof: Sequence[bytes]
) -> None:
    seed_lo, siblings = consistency_siblings(old_size, new_size)
    check_count(proof, len(siblings) + bool(seed_lo))
    hashes = list(proof) if seed_lo else [old_root, *proof]
    check_hashes(hashes)
    old = new = hashes[0]
    for (lo, _), sibling in zip(siblings, hashes[1:], strict=True):
        if lo >= old_size:
            new = node_hash(new, sibling)
        else:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
    if old != old_root or new != new_root:
        raise BadProof(f"the proof does not show that tree {new_size} extends tree {old_size}")


def verify_extends(
    old_size: int, new_size: int, old_root: bytes, new_root: bytes, proof: Sequence[bytes]
) -> None:
    """Like `verify_consistency`, but every tree extends the empty one."""
    if old_size != 0:
        verify_consistency(old_size, new_size, old_root, new_root, proof)
        return
    if not 0 <= new_size <= MAX_SIZE:
        raise BadProof(f"no tree has size {new_size}")
    check_count(proof, 0)
    check_hashes([new_root])
    if old_root != EMPTY_ROOT or (new_size == 0 and new_root != EMPTY_ROOT):
        raise BadProof("a tree of size 0 does not have the empty root")


def check_index(index: int, size: int) -> None:
    if not 0 <= index < size <= MAX_SIZE:
        raise BadProof(f"a tree of size {size} has no entry {index}")


def check_hashes(hashes: Iterable[bytes]) -> None:
    """Otherwise bytes could move between two neighbours without changing their parent."""
    if set(map(len, hashes)) - {HASH_BYTES}:
        raise BadProof(f"a hash in a proof is not {HASH_BYTES} bytes long")


def check_count(proof: Sequence[bytes], wanted: int) -> None:
    if len(proof) != wanted:
        raise BadProof(f"the proof has {len(proof)} hashes, and these sizes need {wanted}")


def consistency_siblings(old_size: int, new_size: int) -> tuple[int, list[tuple[int, int]]]:
    """Where the old tree's last whole subtree starts, and the ranges beside it, deepest first."""
    if not 0 < old_size <= new_size <= MAX_SIZE:
        raise BadProof(f"no consistency proof leads from size {old_size} to size {new_size}")
    siblings = []
    lo, hi = 0, new_size
    while hi != old_size:
        middle = cut(lo, hi)
        if old_size <= middle:
            siblings.append((middle, hi))
            hi = middle
        else:
            siblings.append((lo, middle))
            lo = middle
    return lo, siblings[::-1]
