"""An owner with the real keys tries to pass off a false section."""

import hashlib
from dataclasses import replace

import pytest

from fednode.errors import NewerFormat
from fednode.graph import hashing
from fednode.graph.hashing import SHA3_512
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND, to_datetime
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb
from tests.support.logs import COMMITTED_AT, RUN, Owner, check, codes
from tests.support.trust import NOW, make_federation, make_party


def fails(report, code, verdict="invalid"):
    assert (report.verdict, codes(report.findings)) == (verdict, {code}), report.findings
    if verdict != "insufficient":
        assert (report.nodes, report.runs, report.anchors, report.as_of) == ([], [], [], None)


def manifests(world):
    return [bundle.Record(manifest=note) for note in world.federation.notes_after(1)]


@pytest.fixture
def wire(bank):
    """In a log of three: a plan, this and a census."""
    step = bank.step("wire", [bank.step("plan")], fields={"account": "DE02", "amount": 900})
    bank.anchor()
    return step


def test_a_bundle_that_shows_nothing(world, bank, wire):
    fails(check(world), "proves-nothing")
    fails(check(world, bank.section([])), "proves-nothing")


@pytest.mark.parametrize(
    ("order", "code"),
    [
        ([1, 0, 2, 3], "malformed"),
        ([0, 2, 1, 3], "malformed"),
        ([0, 1, 1, 2, 3], "malformed"),
        ([0, 1, 2, 3, 3], "malformed"),
        ([0, 1, 2, 3, 1], "malformed"),
        ([0, 1, 2], "inclusion"),
        ([0, 2, 3], "inclusion"),
    ],
)
def test_records_out_of_order(world, bank, wire, order, code):
    records = bank.section()
    fails(check(world, [records[at] for at in order]), code)


def test_a_swapped_field(world, bank, wire):
    records = bank.section()
    records[2].entry.body.fields[1].value = b"9"
    fails(check(world, records), "field")


@pytest.mark.parametrize("value", [b"{", b'{"a":1,"a":2}', b"[" * 5000, b"\xff"])
def test_a_committed_value_that_does_not_decode(world, bank, value):
    bank.step("wire", fields=[pb.Field(name="amount", value=value)])
    bank.anchor()
    fails(check(world, bank.section()), "field")


def test_a_node_that_the_head_does_not_cover(world, bank, wire):
    twin = Owner(world, "bank.example", seed=1)
    twin.step("wire", [twin.step("plan")])
    twin.anchor()
    fails(check(world, twin.section(note=bank.head())), "inclusion")


def test_another_algorithm_than_the_manifests(world, bank):
    bank.algorithm = SHA3_512
    bank.step("wire")
    fails(check(world, bank.section(bare=True)), "algorithm")


def test_another_partitions_node_in_the_log(world, bank):
    bank.append(Owner(world, "third.example").step("wire"))
    fails(check(world, bank.section(bare=True)), "not-owned")


def test_a_node_or_a_listed_run_under_anothers_prefix():
    world = make_federation("bank.example", "bank.example/eu", "third.example")
    bank = Owner(world, "bank.example")
    own, other = bank.step("wire"), bank.step("wire", lineage="bank.example/eu/run")
    bank.anchor()
    assert check(world, bank.section([own])).verdict == "verified"
    fails(check(world, bank.section([other])), "not-owned")
    fails(check(world, bank.section([own], lineages=["bank.example"])), "not-owned")


def test_a_census_that_is_not_the_last_entry(world, bank, wire):
    census, last = bank.log[-1], bank.step("hidden")
    fails(check(world, bank.section([wire])), "census")
    for shown, code in ([wire], "inclusion"), ([wire, last], "census"):
        records = bank.section(shown)
        records[0].head.census = census.raw
        fails(check(world, records), code)


@pytest.mark.parametrize("lie", [{"size": 0}, {"lineage": "bank.example/_policy"}])
def test_a_census_out_of_its_place(world, bank, lie):
    bank.step("wire")
    bank.anchor(**lie)
    fails(check(world, bank.section()), "census")


def test_a_census_proof_needs_its_own_census(world, bank, wire):
    fails(check(world, bank.section(bare=True, lineages=[RUN])), "census")
    old = bundle.Record(census=bank.census_proof(bank.log[-1], RUN))
    bank.step("more")
    bank.anchor()
    fails(check(world, bank.section(), [old]), "census")


@pytest.mark.parametrize(("steps", "shown"), [(2, slice(0)), (3, slice(1))])
def test_a_fork(world, bank, wire, steps, shown):
    twin = Owner(world, "bank.example", seed=1)
    nodes = [twin.step("other") for _ in range(steps)]
    twin.anchor()
    fails(check(world, bank.section(), twin.section(nodes[shown])), "fork")


def test_a_seq_used_twice(world, bank):
    first = bank.step("wire")
    bank.step("wire", seq=0)
    fails(check(world, bank.section(bare=True)), "repeated-seq")
    bank.log[1] = first
    fails(check(world, bank.section(bare=True)), "repeated-seq")


def test_a_wrong_signature(world, bank, wire):
    lines = bank.head().splitlines(keepends=True)
    for at in (-3, -1):
        wrong = bank.head(2).splitlines(keepends=True)[at]
        note = b"".join(wrong if line == lines[at] else line for line in lines)
        fails(check(world, bank.section(note=note)), "head")


def test_a_stranger_is_untrusted_and_damage_is_worse(world):
    stranger = Owner(make_federation(make_party("bank.example", seed="other")), "bank.example")
    stranger.step("wire", fields={"amount": 1})
    stranger.anchor()
    records = stranger.section()
    report = check(world, records, expect=RUN)
    fails(report, "untrusted-head", "untrusted")
    assert report.exit_code == 4
    damaged = stranger.section()
    damaged[1].entry.body.fields[0].value = b"2"
    assert check(world, records, damaged).verdict == "invalid"


def test_too_few_witnesses(world, bank, wire):
    report = check(world, bank.section(cosigners=["vendor.example"]))
    fails(report, "no-quorum", "insufficient")
    assert (report.exit_code, report.as_of) == (3, None)
    listing = bank.section([], lineages=[RUN], cosigners=[])
    fails(check(world, listing), "no-quorum", "insufficient")


def test_a_witness_is_not_counted_twice_nor_the_owner_at_all(world, bank, wire):
    once = bank.head(cosigners=["vendor.example", "bank.example"])
    again = bank.head(cosigners=["vendor.example"], at=NOW + 1).splitlines(keepends=True)[-1]
    assert check(world, bank.section(note=once)).verdict == "insufficient"
    assert check(world, bank.section(note=once + again)).verdict in ("insufficient", "invalid")


def test_an_unknown_signature_is_ignored_and_never_shown(world, bank, wire):
    cosigners = [world["vendor.example"], world["third.example"], make_party("regulator.example")]
    root = check(world, bank.section()).anchors[0].root
    report = check(world, bank.section(note=world["bank.example"].head(3, root, cosigners)))
    assert report.verdict == "verified"
    assert "regulator" not in repr(report.to_json())


def test_a_later_head_lends_its_witnesses_but_not_its_time(world, bank, wire):
    old = bank.section(cosigners=[], lineages=[RUN])
    bank.step("later")
    bank.anchor()
    report = check(world, old, bank.consistency(3, at=NOW + 9000), expect=RUN)
    assert (report.verdict, report.as_of) == ("verified", None)
    fails(check(world, old, bank.consistency(2)), "consistency")


def test_a_consistency_proof_to_another_log(world, bank, wire):
    root = check(world, bank.section()).anchors[0].root
    other = bundle.Consistency(note=world.head("third.example", 3, root))
    records = [*bank.section(cosigners=[]), bundle.Record(consistency=other)]
    fails(check(world, records), "consistency")


def test_a_far_future_cosignature_still_gives_a_report(world, bank, wire):
    assert check(world, bank.section(at=2**62)).as_of.year == 9999


def test_the_oldest_anchor_dates_the_report(world, bank, vendor, wire):
    vendor.step("lookup")
    vendor.anchor()
    report = check(world, bank.section(at=NOW + 500), vendor.section())
    assert report.as_of == to_datetime(NOW * SECOND)


def test_with_no_witnesses_it_is_verified_and_says_so():
    world = make_federation("bank.example")
    bank = Owner(world, "bank.example")
    bank.step("wire")
    bank.anchor()
    report = check(world, bank.section())
    assert (report.verdict, report.as_of) == ("verified", to_datetime(COMMITTED_AT))
    assert "unwitnessed" in codes(report.not_checked)


def test_manifests_must_follow_from_the_pin(world, bank, wire):
    old_head = bank.head()
    later = bank.world = world.change(world["bank.example"].rotated("log"), heads=[old_head])
    bank.step("later")
    bank.anchor()
    records = bank.section()
    assert check(world, manifests(later), manifests(later), records).verdict == "verified"
    assert check(later, manifests(later), records).verdict == "verified"
    fails(check(world, records), "untrusted-head", "untrusted")
    fails(check(later, records, manifests(later)), "malformed")
    first = bundle.Record(manifest=world.federation.notes_after(0)[0])
    fails(check(later, [first], records), "malformed")
    rival = world.change(replace(world["third.example"], api_address="127.0.0.1:9"))
    fails(check(later, manifests(rival), records), "manifest", "untrusted")


def test_a_retired_key_needs_a_quorum_or_a_later_head(world, bank, wire):
    plan = bank.log[0]
    alone = bank.section([plan], size=1, bare=True, cosigners=[])
    cosigned = bank.section([plan], size=1, bare=True)
    later = bank.world = world.change(world["bank.example"].rotated("log"), heads=[bank.head()])
    bank.anchor()
    fails(check(later, alone), "untrusted-head", "untrusted")
    assert "replaced-signers" in codes(check(later, cosigned).not_checked)
    report = check(later, alone, bank.consistency(1), allow="policy-currency")
    assert report.verdict == "verified"
    assert "replaced-signers" not in codes(report.not_checked)


def test_a_newer_header_raises_only_if_it_is_in_the_log(world, bank, wire):
    raw = wire.raw[:5] + b"\3" + wire.raw[6:]
    records = bank.section(withhold=True)
    records[2].entry.header = raw
    fails(check(world, records), "inclusion")
    ref = Ref(bank.prefix, hashlib.sha256(hashing.NODE + raw).digest())
    bank.append(Header(raw, wire.core, wire.envelope, ref))
    with pytest.raises(NewerFormat):
        check(world, bank.section(bare=True))
