"""Every proof in small trees, then each of its hashes damaged."""

from hashlib import sha256
from itertools import combinations
from random import Random

import pytest

from fednode.errors import BadProof, Malformed
from fednode.tlog import inclusion, merkle
from fednode.tlog.frontier import Frontier
from fednode.tlog.inclusion import inclusion_proof
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.tlog.multiproof import verify_multi
from fednode.tlog.proving import consistency_proof, multi_from_inclusions, multi_proof

LEAVES = [merkle.leaf_hash(b"entry %d" % n) for n in range(33)]
READ = merkle.memory_reader(LEAVES)


def plain_root(leaves):
    if len(leaves) < 2:
        return leaves[0] if leaves else sha256().digest()
    k = max(2**n for n in range(8) if 2**n < len(leaves))
    return sha256(b"\1" + plain_root(leaves[:k]) + plain_root(leaves[k:])).digest()


ROOTS = [plain_root(LEAVES[:size]) for size in range(len(LEAVES) + 1)]
SIZES = range(1, len(ROOTS))


def flipped(digest):
    return bytes((digest[0] ^ 1,)) + digest[1:]


def damaged(proof):
    yield [*proof, EMPTY_ROOT]
    yield [EMPTY_ROOT, *proof]
    for n, digest in enumerate(proof):
        yield [*proof[:n], flipped(digest), *proof[n + 1 :]]
        yield [*proof[:n], *proof[n + 1 :]]


def refuses(verify, *arguments):
    with pytest.raises(BadProof):
        verify(*arguments)


def test_every_inclusion_proof():
    verify = inclusion.verify_inclusion
    for size in SIZES:
        root = ROOTS[size]
        for index, leaf in enumerate(LEAVES[:size]):
            proof = inclusion_proof(index, size, READ)
            verify(leaf, index, size, proof, root)
            refuses(verify, flipped(leaf), index, size, proof, root)
            refuses(verify, leaf, index, size, proof, flipped(root))
            refuses(verify, leaf, index + 1, size, proof, root)
            refuses(verify, leaf, index - 1, size, proof, root)
            for wrong in damaged(proof):
                refuses(verify, leaf, index, size, wrong, root)


def test_every_consistency_proof():
    verify = merkle.verify_extends
    for new in SIZES:
        for old in range(new + 1):
            proof = consistency_proof(old, new, READ)
            verify(old, new, ROOTS[old], ROOTS[new], proof)
            refuses(verify, old, new, flipped(ROOTS[old]), ROOTS[new], proof)
            if old:
                refuses(verify, old, new, ROOTS[old], flipped(ROOTS[new]), proof)
            if old < new:
                refuses(verify, new, old, ROOTS[new], ROOTS[old], proof)
            for wrong in damaged(proof):
                refuses(verify, old, new, ROOTS[old], ROOTS[new], wrong)


def test_only_extends_starts_from_the_empty_tree():
    merkle.verify_extends(0, 0, EMPTY_ROOT, EMPTY_ROOT, [])
    refuses(merkle.verify_extends, 0, 0, EMPTY_ROOT, ROOTS[1], [])
    refuses(merkle.verify_consistency, 0, 1, EMPTY_ROOT, ROOTS[1], [])


def test_every_multi_proof():
    for size in range(1, 10):
        subsets = (c for n in range(1, size + 1) for c in combinations(range(size), n))
        for chosen in subsets:
            leaves = {index: LEAVES[index] for index in chosen}
            proof = multi_proof(chosen, size, READ)
            verify_multi(leaves, size, proof, ROOTS[size])
            paths = {index: inclusion_proof(index, size, READ) for index in chosen}
            assert multi_from_inclusions(paths, size) == proof
            for wrong in damaged(proof):
                refuses(verify_multi, leaves, size, wrong, ROOTS[size])
            for index in chosen:
                altered = leaves | {index: flipped(LEAVES[index])}
                refuses(verify_multi, altered, size, proof, ROOTS[size])


def test_a_multi_proof_runs_from_left_to_right():
    expected = [plain_root(LEAVES[:2]), LEAVES[3], LEAVES[4], LEAVES[6]]
    assert multi_proof([5, 2, 5], 7, READ) == expected
    assert multi_proof(range(7), 7, READ) == []


@pytest.mark.parametrize("extra", [-1, 4, 2**64])
def test_a_multi_proof_covers_no_entry_outside_the_tree(extra):
    leaves = dict(enumerate(LEAVES[:4])) | {extra: LEAVES[9]}
    refuses(verify_multi, leaves, 4, [], ROOTS[4])


def test_a_multi_proof_of_nothing_proves_nothing():
    refuses(verify_multi, {}, 4, [ROOTS[4]], ROOTS[4])


def test_inclusions_for_another_size_do_not_merge():
    refuses(multi_from_inclusions, {0: inclusion_proof(0, 4, READ)}, 5)


def test_bytes_cannot_move_between_neighbours():
    left, right = LEAVES[0][:-1], LEAVES[0][-1:] + LEAVES[1]
    refuses(inclusion.verify_inclusion, left, 0, 2, [right], ROOTS[2])
    refuses(verify_multi, {0: left, 1: right}, 2, [], ROOTS[2])
    refuses(merkle.verify_consistency, 1, 2, left, ROOTS[2], [right])


def test_a_multi_proof_of_100_000_entries_reads_each_subtree_once():
    leaves = [sha256(b"%d" % n).digest() for n in range(150_001)]
    tree, reads = merkle.memory_reader(leaves), []

    def read(level, index):
        reads.append((level, index))
        return tree(level, index)

    chosen = Random(1).sample(range(len(leaves)), 100_000)
    proof = multi_proof(chosen, len(leaves), read)
    root = merkle.range_root(0, len(leaves), tree)
    verify_multi({index: leaves[index] for index in chosen}, len(leaves), proof, root)
    assert len(set(reads)) == len(reads) <= len(leaves) - len(chosen)


def test_every_range_has_its_root():
    for lo, hi in combinations(range(len(ROOTS)), 2):
        assert merkle.range_root(lo, hi, READ) == plain_root(LEAVES[lo:hi])


def test_a_frontier_reports_every_subtree_and_survives_storage():
    frontier, stored = Frontier(), {}
    assert frontier.root() == EMPTY_ROOT
    for index, leaf in enumerate(LEAVES):
        before, frontier = frontier, frontier.copy()
        stored[0, index] = leaf
        stored |= {(level, n): digest for level, n, digest in frontier.append(leaf)}
        assert (before.size, before.root()) == (index, ROOTS[index])
        assert frontier.root() == ROOTS[index + 1]
        reread = Frontier.read(index + 1, lambda *place, known=stored: known[place])
        assert reread.to_bytes() == frontier.to_bytes()
        frontier = Frontier.from_bytes(frontier.to_bytes())
    assert all(READ(*place) == digest for place, digest in stored.items())


@pytest.mark.parametrize("data", [b"", bytes(7), bytes(9), bytes(7) + b"\3" + bytes(32)])
def test_a_damaged_frontier_is_refused(data):
    with pytest.raises(Malformed):
        Frontier.from_bytes(data)
