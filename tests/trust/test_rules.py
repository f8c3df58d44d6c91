"""What a version may change, and whose signatures it needs."""

from dataclasses import replace

import msgspec
import pytest

from fednode.errors import BadManifest, InvalidInput
from fednode.graph.refs import Ref
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import COSIGNATURE, VerifierKey
from fednode.tlog.signing import sign_note
from fednode.trust import drafting
from fednode.trust.drafting import Draft
from fednode.trust.federation import Federation
from fednode.trust.manifest import Member, OutsideWitness
from tests.support.trust import World, make_federation, make_key, make_party, signed

ROOT = bytes(32)
EMPTY = World(None, {})
FIVE = make_federation(*"abcde")
LONE = make_federation(*"abcde", witnesses=dict.fromkeys("abcde", ()))
HANDOVER = Ref("a", bytes(32))
SPLIT = make_party("a/eu", admin=FIVE["a"].admin)


def required(draft):
    return sorted(key.name for key in draft.consent.required)


def altered(draft, **fields):
    return Draft.of(draft.base, replace(draft.change, **fields))


def outside(name="notary", seed=""):
    return OutsideWitness(name, make_key(name, COSIGNATURE, seed).verifier, "https://w.example/")


def test_everyone_signs_version_1():
    draft = signed(EMPTY.draft(*FIVE.parties.values()), *(FIVE[name] for name in "abc"))
    with pytest.raises(BadManifest, match="lacks the signatures of d, e$"):
        draft.finished()


def test_half_is_not_a_majority_and_a_newcomer_has_no_vote():
    world, newcomer = make_federation(*"abcd"), make_party("x")
    draft = signed(world.draft(newcomer), world["a"], world["b"], newcomer)
    with pytest.raises(BadManifest, match="any 1 of c, d"):
        draft.finished()
    assert signed(draft, world["d"]).finished().entry("x").witnesses == tuple("abcd")


def test_a_majority_cannot_change_an_entry_without_its_owner():
    draft = FIVE.draft(replace(FIVE["a"], peer_address="elsewhere.example:1"))
    assert draft.change.heads == ()
    with pytest.raises(BadManifest, match="lacks the signatures of a$"):
        signed(draft, *(FIVE[name] for name in "bcde")).finished()


def test_removal_needs_no_consent():
    draft = LONE.draft(remove=["a"], unanchored=["a"])
    after = signed(draft, LONE["b"], LONE["c"], LONE["d"]).finished()
    assert "a" not in after.current.members and after.entry("a") is None
    assert after.owner_of("a/run") is None and after.by_certificate(LONE["a"].certificate) is None
    assert after.algorithm_of("a") == "sha256" and after.may_hold("a", "a/run")
    assert after.partitions_under("a") == ["a"]


def test_a_removed_prefix_cannot_be_taken_over():
    world = LONE.change(remove=["a"], unanchored=["a"])
    impostor = make_key("impostor")
    assert "a" in required(world.draft(make_party("a/payments", admin=impostor)))
    usurper = make_party("a", admin=impostor, seed="x")
    assert "a" in required(world.draft(usurper.next_generation()))
    with pytest.raises(BadManifest, match="generation 2"):
        world.draft(usurper)
    namesake = world.draft(make_party("z", admin=make_key("a", seed="x")))
    assert LONE["a"].admin.verifier in namesake.consent.required
    assert world.change(LONE["a"].next_generation()).federation.entry("a").generation == 2


def test_an_admin_key_rotates_with_both_keys_and_the_old_one_then_has_no_vote():
    old, new = FIVE["a"], FIVE["a"].rotated("admin")
    assert FIVE.draft(new).consent.required == {old.admin.verifier, new.admin.verifier}
    world = FIVE.change(new)
    draft = signed(world.draft(make_party("x")), make_party("x"), FIVE["b"], FIVE["c"])
    with pytest.raises(BadManifest, match="any 1 of a, d, e"):
        world.federation.extended([sign_note(draft.note, old.admin).to_bytes()])
    assert signed(draft, new).finished().version == 3
    with pytest.raises(BadManifest, match="retired, and cannot return"):
        world.draft(old)


def test_a_member_with_two_partitions_counts_once():
    parties = [*FIVE.parties.values(), make_party("a2", admin=FIVE["a"].admin)]
    world = make_federation(*parties)
    assert world.federation.entry("b").witnesses == tuple("acde")
    assert world.federation.entry("a2").witnesses == tuple("bcde")
    assert len(world.draft(make_party("x")).consent.voters) == 5
    with pytest.raises(BadManifest, match="counts once"):
        EMPTY.draft(*parties, witnesses={"b": ["a", "a2"]})
    with pytest.raises(BadManifest, match="a2 cannot witness a"):
        EMPTY.draft(*parties, witnesses={"a": ["a2"]})


def test_a_transfer_needs_both_owners_and_cannot_merge_two_seats():
    sold = replace(FIVE["b"], admin=FIVE["c"].admin)
    assert required(LONE.draft(sold)) == ["b", "c"]
    with pytest.raises(BadManifest, match="counts once"):
        FIVE.draft(sold, unanchored=["b"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"witnesses": {"a": ["a"]}}, "a cannot witness a"),
        ({"witnesses": {"a": ["nobody"]}}, "nobody, which is not listed"),
        ({"witnesses": {"a": ["b", "b"]}}, "listed once"),
        ({"witnesses": {"a": [f"w{n}" for n in range(33)]}}, "limit is 32"),
        ({"witnesses": {"typo": []}}, "typo"),
        ({"tolerated": {"a": 4}}, "cannot tolerate 4 liars among 4"),
        ({"tolerated": {"a": -1}}, "cannot tolerate"),
        ({"outside_witnesses": [outside("a")]}, "names both"),
        ({"remove": ["typo"]}, "typo"),
    ],
)
def test_bad_choices_are_refused(options, cause):
    with pytest.raises((BadManifest, InvalidInput), match=cause):
        EMPTY.draft(*FIVE.parties.values(), **options)


@pytest.mark.parametrize(
    ("party", "cause"),
    [
        (replace(make_party("x"), log=FIVE["a"].log.renamed("x/_log/1")), "log key of a"),
        (replace(make_party("x"), witness=FIVE["a"].witness.renamed("x/_witness")), "key of a"),
        (replace(make_party("x"), admin=FIVE["a"].admin.renamed("x")), "admin key of a"),
        (replace(make_party("x"), certificate=FIVE["a"].certificate), "certificate of a"),
        (replace(make_party("x"), log=make_key("a/_log/1", seed="x")), "must be named x/_log/1"),
        (replace(make_party("x"), witness=make_key("x/_witness")), "has type 1"),
        (make_party("x").next_generation(), "generation 1"),
        (FIVE["a"].next_generation().next_generation(), "generation 1 or 2"),
        (replace(FIVE["a"], algorithm="sha3-512"), "hash never changes"),
        (FIVE["a"], "changes nothing"),
    ],
)
def test_bad_entries_are_refused(party, cause):
    with pytest.raises(BadManifest, match=cause):
        FIVE.draft(party, unanchored=["a"])


def test_a_member_must_own_a_partition():
    draft = FIVE.draft(make_party("x"))
    members = (*draft.change.members, Member(make_key("y").verifier))
    with pytest.raises(BadManifest, match="y owns no partition"):
        altered(draft, members=members)
    with pytest.raises(BadManifest, match="x owns a partition but is not a member"):
        altered(draft, members=())


@pytest.mark.parametrize(
    ("parties", "options", "logs"),
    [
        ([FIVE["a"].rotated("log")], {}, "a"),
        ([FIVE["a"].next_generation()], {}, "a"),
        ([], {"witnesses": {"a": ["b"]}}, "a"),
        ([], {"tolerated": {"a": 0}}, "a"),
        ([FIVE["a"], make_party("x")], {}, "a"),
        ([FIVE["a"].rotated("witness")], {}, "bcde"),
        ([], {"remove": ["a"]}, "abcde"),
    ],
)
def test_a_change_of_signers_records_exactly_the_heads_concerned(parties, options, logs):
    with pytest.raises(BadManifest, match=f"of {', '.join(logs)}.*no anchor was given"):
        FIVE.draft(*parties, **options)
    draft = FIVE.draft(*parties, heads=[FIVE.head(p, 9, ROOT) for p in "abcde"], **options)
    assert draft.change.heads == tuple(Checkpoint(f"{p}/_log/1", 9, ROOT) for p in logs)
    with pytest.raises(BadManifest, match="without recording its head"):
        altered(draft, heads=draft.change.heads[1:])
    with pytest.raises(BadManifest, match="whose signers do not change"):
        altered(draft, heads=(*draft.change.heads, Checkpoint("z/_log/1", 1, ROOT)))


def test_a_stolen_witness_key_is_retired_without_those_that_it_watches():
    assert required(FIVE.draft(FIVE["a"].rotated("witness"), unanchored="bcde")) == ["a"]


@pytest.mark.parametrize(("size", "root"), [(8, ROOT), (9, b"x" * 32), (0, ROOT)])
def test_recorded_heads_never_go_back(size, root):
    world = FIVE.change(FIVE["a"].rotated("log"), heads=[FIVE.head("a", 9, ROOT)])
    with pytest.raises(BadManifest, match="the head of a/_log/1"):
        world.draft(world["a"].rotated("log"), heads=[world.head("a", size, root)])


def test_those_who_rely_on_an_outside_witness_answer_for_it():
    world = LONE.change(outside_witnesses=[outside()], witnesses={"b": ["notary"]}, unanchored="b")
    assert world.federation.witness_keys("b") == {"notary": outside().key}
    assert required(world.draft(outside_witnesses=[outside(seed="x")], unanchored="b")) == ["b"]
    usurper = make_party("notary")
    draft = world.draft(make_party("other"))
    entry = usurper.identity.entry()
    swap = altered(
        draft,
        members=(usurper.identity.member(),),
        partitions=(entry,),
        removed_outside_witnesses=("notary",),
        heads=(Checkpoint("b/_log/1", 1, ROOT),),
    )
    assert required(swap) == ["b", "notary"]


UNCOUNTED = [
    VerifierKey("future", 0x7F, b"k" * 48),
    VerifierKey("future", 2, b"k" * 91),
    VerifierKey("future", 6, b"k" * 1311),
    VerifierKey("f" * 256, 6, b"k" * 1312),
]


@pytest.mark.parametrize("key", UNCOUNTED)
def test_a_witness_that_would_never_count_is_not_drafted(key):
    with pytest.raises(BadManifest, match="would never count"):
        make_federation("a", outside_witnesses=[OutsideWitness("future", key)])


@pytest.mark.parametrize("role", ["log_key", "witness_key"])
@pytest.mark.parametrize("type", [6, 0x7F])
def test_a_key_that_no_peer_signs_with_is_not_drafted(role, type):
    identity = make_party("a").identity
    key = VerifierKey(VerifierKey.parse(getattr(identity, role)).name, type, b"k" * 1312)
    with pytest.raises(BadManifest, match="a peer signs with"):
        drafting.draft_version(None, [msgspec.structs.replace(identity, **{role: str(key)})])


@pytest.mark.parametrize("key", UNCOUNTED)
def test_such_a_key_in_a_signed_version_breaks_nothing(key, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(drafting, "_check_keys_count", lambda *_: None)
        world = make_federation(
            *"abcd",
            outside_witnesses=[OutsideWitness("future", key)],
            witnesses={"a": ["b", "c", "d", "future"]},
        )
    assert Federation.parse(world.federation.to_bytes()).version == 1
    assert world.change(remove=["future"], unanchored=["a"]).federation.version == 2
    with pytest.raises(BadManifest, match="would never count"):
        world.draft(witnesses={"b": ["future"]}, unanchored=["b"])
    head = world.federation.check_head(world.head("a", 1, ROOT))
    assert (head.witness_count, sorted(head.cosigned), head.has_quorum) == (4, list("bcd"), True)


def test_a_split_cites_a_handover_and_moves_the_lineages():
    after = FIVE.change(SPLIT, handovers={"a/eu": HANDOVER}).federation
    assert after.history.handovers["a/eu"] == HANDOVER
    assert [after.owner_of(name).prefix for name in ("a/eu/run", "a/europe")] == ["a/eu", "a"]
    assert after.may_hold("a/eu", "a/eu/run") and not after.may_hold("a", "a/eu/run")
    assert not after.may_hold("a", "a.evil/run") and not after.may_hold("z", "z/run")
    assert after.partitions_under("a") == ["a", "a/eu"]


@pytest.mark.parametrize(
    ("party", "ref", "cause"),
    [
        (SPLIT, None, "must cite a handover"),
        (SPLIT, Ref("b", bytes(32)), "must cite a handover"),
        (SPLIT, Ref("a", bytes(64)), "must cite a handover"),
        (make_party("a/eu"), HANDOVER, "a must own it"),
        (make_party("x"), HANDOVER, "not being split off"),
    ],
)
def test_bad_splits_are_refused(party, ref, cause):
    with pytest.raises(BadManifest, match=cause):
        FIVE.draft(party, handovers={party.prefix: ref} if ref else {})


def test_a_chosen_witness_list_survives_a_move():
    world = make_federation(*"abcde", witnesses={"a": ["b", "c"]}, tolerated={"a": 1})
    moved = world.change(replace(world["a"], api_address="[::1]:9"), make_party("x"))
    entry = moved.federation.entry("a")
    assert (entry.witnesses, entry.tolerated, entry.api_address) == (("b", "c"), 1, "[::1]:9")
