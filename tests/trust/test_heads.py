"""Which heads a manifest vouches for, before and after their signers are replaced."""

import pytest

from fednode.errors import BadProof, BadSignature, Malformed, RetiredKey, Untrusted
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import leaf_hash, memory_reader, root_of
from fednode.tlog.note import Note, SignatureLine
from fednode.tlog.proving import consistency_proof
from fednode.tlog.signing import cosign, sign_note
from tests.support.trust import NOW, make_federation, make_party

LEAVES = [leaf_hash(bytes([number])) for number in range(20)]
FALSE_ROOT = b"x" * 32
OLD = make_federation(*"abcde")
SOLO = make_federation("a")


def true_head(world, size, prefix="a", **options):
    return world.head(prefix, size, root_of(LEAVES[:size]), **options)


def rotated(world):
    return world.change(world["a"].rotated("log"), heads=[true_head(world, 10)])


NEW = rotated(OLD)


def test_a_quorum_is_counted_and_dated():
    note = Note.parse(true_head(OLD, 5, cosigners=[]))
    for seconds, name in enumerate("bcde", start=1):
        note = note.with_lines([cosign(note.text, OLD[name].witness, seconds)])
        head = OLD.federation.check_head(note.to_bytes())
        assert (head.has_quorum, head.as_of) == (seconds >= 3, {3: 1, 4: 2}.get(seconds))
    assert (head.partition, head.generation, head.size, head.quorum) == ("a", 1, 5, 3)


def test_only_listed_witnesses_count_and_only_their_lines_are_kept():
    note = OLD["a"].head(5, FALSE_ROOT, [OLD["a"], OLD["b"], make_party("stranger")])
    head = OLD.federation.check_head(note)
    assert list(head.cosigned) == ["b"]
    assert head.vouched_note.to_bytes() == OLD["a"].head(5, FALSE_ROOT, [OLD["b"]])


def test_an_unwitnessed_head_needs_no_cosignature():
    head = SOLO.federation.check_head(true_head(SOLO, 5))
    assert (head.quorum, head.has_quorum, head.as_of) == (0, True, None)


def test_strangers_and_other_partitions_keys_are_untrusted():
    borrowed = sign_note(Note(Checkpoint("a/_log/1", 1, FALSE_ROOT).text), OLD["b"].log).to_bytes()
    others = (make_party("z"), make_party("a", seed="x"), OLD["a"].next_generation())
    for note in (borrowed, *(party.head(1, FALSE_ROOT) for party in others)):
        with pytest.raises(Untrusted):
            OLD.federation.check_head(note)


def test_damage_is_not_mistaken_for_a_stranger():
    note = true_head(OLD, 5)
    with pytest.raises(BadSignature):
        OLD.federation.check_head(note.replace(b"\n5\n", b"\n6\n"))
    key = OLD["b"].witness.verifier
    wrong = Note.parse(note).with_lines([SignatureLine(key.name, key.id, bytes(72))])
    with pytest.raises(BadSignature):
        OLD.federation.check_head(wrong.to_bytes())
    with pytest.raises(Malformed):
        OLD.federation.check_head(note[:-1])


def test_an_anchor_from_before_a_rotation_verifies_under_the_later_pin():
    head = NEW.federation.check_head(true_head(OLD, 5))
    assert head.has_quorum and head.assumed_prefix_of.size == 10
    for world, size in ((OLD, 10), (NEW, 10), (NEW, 11)):
        head = NEW.federation.check_head(true_head(world, size, cosigners=[]))
        assert (head.size, head.assumed_prefix_of) == (size, None)


@pytest.mark.parametrize(
    ("size", "cosigners", "cause"),
    [
        (11, "bcde", "retired at size 10"),
        (10, "bcde", "not the one that the manifest records"),
        (9, "bc", "neither a quorum nor a later head"),
    ],
)
def test_a_thief_gains_nothing_from_a_retired_log_key(size, cosigners, cause):
    with pytest.raises(Untrusted, match=cause):
        NEW.federation.check_head(OLD.head("a", size, FALSE_ROOT, cosigners=cosigners))


def test_a_thief_gains_nothing_from_an_unwitnessed_partitions_retired_key():
    with pytest.raises(RetiredKey):
        rotated(SOLO).federation.check_head(SOLO.head("a", 9, FALSE_ROOT))


def test_a_new_key_cannot_rewrite_what_came_before_it():
    with pytest.raises(Untrusted, match="older than the key"):
        NEW.federation.check_head(NEW.head("a", 9, FALSE_ROOT))


@pytest.mark.parametrize("size", [5, 12])
def test_a_later_head_vouches_for_a_retired_keys_true_heads_only(size):
    later = NEW.federation.check_head(true_head(NEW, 20))
    link = {"later": later, "proof": consistency_proof(size, 20, memory_reader(LEAVES))}
    note = true_head(OLD, size, cosigners=[])
    with pytest.raises(RetiredKey):
        NEW.federation.check_head(note)
    head = NEW.federation.check_head(note, **link)
    assert (head.size, head.has_quorum, head.assumed_prefix_of) == (size, False, None)
    with pytest.raises(BadProof):
        NEW.federation.check_head(OLD.head("a", size, FALSE_ROOT), **link)
    link["later"] = NEW.federation.check_head(true_head(NEW, 20, "b"))
    with pytest.raises(BadProof):
        NEW.federation.check_head(note, **link)


def test_a_retired_witness_key_counts_only_up_to_the_recorded_head():
    heads = [true_head(OLD, 10, prefix) for prefix in "acde"]
    world = OLD.change(OLD["b"].rotated("witness"), heads=heads)
    for signers, size, counts in ((OLD, 9, 1), (OLD, 11, 0), (world, 9, 0), (world, 11, 1)):
        head = world.federation.check_head(true_head(signers, size, cosigners="b"))
        assert len(head.cosigned) == counts


def test_old_and_new_witnesses_never_add_up_to_a_quorum():
    before = make_federation(*"abcde", witnesses={"a": ["b", "c"]})
    world = before.change(witnesses={"a": ["d", "e"]}, heads=[true_head(before, 10)])
    mixed = world.federation.check_head(true_head(world, 10, cosigners="bd"))
    assert not mixed.has_quorum and len(mixed.vouched_note.lines) == 3
    for size, cosigners, quorate in ((10, "bc", True), (10, "de", True), (11, "bc", False)):
        note = true_head(world, size, cosigners=cosigners)
        assert world.federation.check_head(note).has_quorum == quorate


def test_an_owner_cannot_dodge_its_witnesses_with_a_head_from_before_it_had_any():
    world = SOLO.change(SOLO["a"], make_party("b"), heads=[true_head(SOLO, 10)])
    assert not world.federation.check_head(SOLO.head("a", 9, FALSE_ROOT)).has_quorum
    assert world.federation.check_head(true_head(SOLO, 10)).has_quorum


def test_an_old_generation_ends_at_its_final_head():
    world = OLD.change(OLD["a"].next_generation(), heads=[true_head(OLD, 10)])
    federation = world.federation
    assert [head.size for head in federation.recorded_heads("a/_log/1")] == [10]
    assert federation.check_head(true_head(OLD, 4)).generation == 1
    assert federation.check_head(true_head(world, 4)).generation == 2
    with pytest.raises(RetiredKey):
        federation.check_head(true_head(OLD, 11))


def test_a_removed_partitions_old_heads_still_verify():
    world = OLD.change(remove=["a"], heads=[true_head(OLD, 10, prefix) for prefix in "abcde"])
    assert world.federation.check_head(true_head(OLD, 7)).has_quorum
    assert world.federation.witness_keys("a") == {}
    with pytest.raises(RetiredKey):
        world.federation.check_head(true_head(OLD, 11))


def test_former_witnesses_give_an_old_anchor_no_new_date():
    bank, first, second, third = (f"{name}.example" for name in ("bank", "w1", "w2", "w3"))
    world = make_federation(bank, first, second, third, witnesses={bank: [first, second]})
    old = world.head(bank, 5, bytes(32), at=NOW + 999)
    assert world.federation.check_head(old).as_of == NOW + 999
    for witnesses, as_of in ([third], None), ([second, third], NOW + 999):
        later = world.change(world[bank], witnesses={bank: witnesses}, heads=[old])
        head = later.federation.check_head(old)
        assert (head.has_quorum, head.as_of) == (True, as_of)


def test_a_witness_that_still_serves_bounds_the_date_that_former_ones_give():
    bank, *names = (f"{name}.example" for name in ("bank", "w1", "w2", "w3"))
    world = make_federation(bank, *names)
    renewed = Note.parse(world.head(bank, 5, bytes(32), cosigners=names[:2], at=NOW + 999))
    note = renewed.with_lines([cosign(renewed.text, world[names[2]].witness, NOW)]).to_bytes()
    later = world.change(
        world[bank], witnesses={bank: names[2:]}, heads=[world.head(bank, 9, bytes(32))]
    )
    assert later.federation.check_head(note).as_of == NOW
