from itertools import combinations_with_replacement

import pytest

from fednode.cli.output import report_lines
from fednode.errors import FednodeError, Untrusted
from fednode.proof.forks import check_fork, fork_proof
from fednode.tlog.merkle import EMPTY_ROOT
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


def ended(world, bank, how, size):
    """The next version, which records the bank's head at that size."""
    party, heads = world[bank.prefix], [bank.head(size)]
    if how == "removal":
        others = [one for one in world.parties if one != bank.prefix]
        heads += [world.head(one, 0, EMPTY_ROOT) for one in others]
        return world.change(remove=[bank.prefix], heads=heads)
    changed = {
        "recovery": party.next_generation(),
        "rotation": party.rotated("log"),
        "recovery with a new key": party.rotated("log").next_generation(),
    }
    return world.change(changed[how], heads=heads)


@pytest.mark.parametrize("recorded", [2, 4, 5, 6, 9])
@pytest.mark.parametrize("how", ["removal", "recovery", "rotation", "recovery with a new key"])
def test_a_fork_convicts_under_every_later_manifest(world, bank, how, recorded):
    rival = grown(grown(bank, 9).copy(3), 9)
    later = ended(world, bank, how, recorded)
    carried = [pb.Record(manifest=note) for note in later.federation.notes_after(1)]
    for small, large in (4, 4), (4, 6):
        fork = [pb.Record(fork=proof(bank, small, rival, large))]
        for report in check(later, fork), check(world, carried, fork):
            assert (report.verdict, report.convicted) == ("invalid", "bank.example/_log/1")
            assert ("may have been stolen" in report.findings[0].message) == (how != "recovery")
        with pytest.raises(FednodeError):
            check_fork(proof(bank, small, bank, large), later.federation)


def test_a_retired_key_alone_cannot_frame_its_successor(world, bank):
    later = ended(world, grown(bank, 3), "rotation", 3)
    for size in 2, 3, 5:
        stolen, true = (
            world[bank.prefix].head(size, b"x" * 32),
            later.head(bank.prefix, size, bytes(32)),
        )
        for pair in (stolen, true), (true, stolen):
            with pytest.raises(Untrusted, match="two keys"):
                check_fork(fork_proof(*pair), later.federation)


def test_a_new_key_that_contradicts_the_recorded_head_stays_convicted(world, bank):
    second = ended(world, grown(bank, 3), "rotation", 3)
    party = second[bank.prefix]
    third = second.change(party.rotated("log"), heads=[party.head(4, bytes(32))])
    fork = fork_proof(bank.head(3, cosigners=[]), party.head(3, b"x" * 32))
    for version, is_retired in (second, False), (third, True):
        found = check_fork(fork, version.federation)
        assert (found.key, found.is_retired) == (party.log.verifier, is_retired)


def test_a_fork_proof_stands_alone(world, bank):
    fork = [pb.Record(fork=proof(grown(bank, 1), 1, grown(bank.copy(0), 1), 1))]
    bank.anchor()
    for parts in (fork, bank.section()), (bank.section(), fork), (fork, fork):
        assert codes(check(world, *parts).findings) == {"malformed"}
