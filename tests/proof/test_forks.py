from itertools import combinations_with_replacement

import pytest

from fednode.cli.output import report_lines
from fednode.errors import FednodeError
from fednode.proof.forks import check_fork, fork_proof
from fednode.v1 import bundle_pb2 as pb
from tests.support.logs import Owner, check, codes
from tests.support.trust import make_federation, make_party

SIZES = list(combinations_with_replacement(range(1, 10), 2))


def grown(owner, size):
    while len(owner.log) < size:
        owner.step("step", fields={"n": 1})
    return owner


def proof(one, small, other, large):
    """What `other` would prove of its own tree, set against a head of `one`."""
    prefix = other.copy(large).prefix_proof(small)[0].prefix
    heads = one.head(small, cosigners=[]), other.head(large, cosigners=[])
    return fork_proof(*heads, prefix.root if small < large else b"", prefix.hashes)


def damaged(fork):
    def edited(**parts):
        whole = {name: getattr(fork, name) for name in fork.DESCRIPTOR.fields_by_name}
        return pb.Fork(**whole | parts)

    hashes = list(fork.hashes)
    yield edited(prefix_root=bytes(32))
    yield edited(prefix_root=b"short")
    yield edited(hashes=[*hashes, bytes(32)])
    yield edited(smaller=b"")
    yield edited(larger=fork.larger.replace(b"\n", b"\n1", 1))
    for at in range(len(hashes)):
        yield edited(hashes=hashes[:at] + hashes[at + 1 :])
        yield edited(hashes=[*hashes[:at], bytes(32), *hashes[at + 1 :]])
    if hashes:
        yield edited(prefix_root=b"")
        yield edited(prefix_root=b"", hashes=[])
        yield edited(smaller=fork.larger, larger=fork.smaller)


def test_a_fork_convicts_at_every_pair_of_sizes(world, bank):
    grown(bank, 9)
    rivals = [grown(bank.copy(shared), 9) for shared in range(9)]
    for small, large in SIZES:
        for rival in rivals[:small]:
            report = check(world, [pb.Record(fork=proof(bank, small, rival, large))])
            assert (report.verdict, codes(report.findings)) == ("invalid", {"fork"})
            assert report.convicted == "bank.example/_log/1"
    assert report_lines(report)[0].endswith("proof holds, and convicts bank.example/_log/1")


def test_no_honest_or_damaged_pair_convicts(world, bank):
    rival = grown(grown(bank, 9).copy(0), 9)
    for small, large in SIZES:
        honest, true = proof(bank, small, bank, large), proof(bank, small, rival, large)
        borrowed = fork_proof(honest.smaller, honest.larger, true.prefix_root, true.hashes)
        for fork in honest, borrowed, *damaged(honest), *damaged(true):
            with pytest.raises(FednodeError):
                check_fork(fork, world.federation)


def test_a_proof_that_fails_says_so(world, bank, vendor):
    elsewhere = make_federation(make_party(bank.prefix, seed="forged"))
    forger = Owner(elsewhere, bank.prefix, seed=1)
    recovered = world.change(world[bank.prefix].next_generation(), heads=[grown(bank, 3).head()])
    successor = bank.copy(0, world=recovered)
    for other, verdict in [
        (bank, "invalid"),
        (vendor, "invalid"),
        (successor, "invalid"),
        (forger, "untrusted"),
    ]:
        report = check(recovered, [pb.Record(fork=proof(bank, 2, grown(other, 3), 3))])
        assert (report.verdict, report.convicted) == (verdict, None)
        assert "convicts nobody" in report_lines(report)[1]


def test_a_fork_proof_stands_alone(world, bank):
    fork = [pb.Record(fork=proof(grown(bank, 1), 1, grown(bank.copy(0), 1), 1))]
    bank.anchor()
    for parts in (fork, bank.section()), (bank.section(), fork), (fork, fork):
        assert codes(check(world, *parts).findings) == {"malformed"}
