"""An owner with the real keys tries to leave something out."""

import pytest

from fednode.errors import InvalidInput
from fednode.graph.names import delegated_lineage
from tests.support.logs import RUN, Owner, check, codes, outcome, summary
from tests.support.trust import make_federation


@pytest.fixture
def run(bank):
    plan = bank.step("plan")
    return [plan, bank.step("refused", [plan], zone="other"), bank.step("wire", [plan])]


def test_a_whole_run(world, bank, run):
    closing = bank.close()
    bank.step("unrelated", lineage="bank.example/payments/run-43")
    bank.anchor()
    report = check(world, bank.section([*run, closing], lineages=[RUN]), expect=RUN)
    assert (report.verdict, report.runs, report.closed) == ("verified", [RUN], {RUN: "ok"})
    assert "run-currency" not in codes(report.not_checked)


@pytest.mark.parametrize("dropped", range(3))
def test_a_node_dropped_from_the_bundle(world, bank, run, dropped):
    bank.anchor()
    records = bank.section([node for node in run if node is not run[dropped]], lineages=[RUN])
    report = check(world, records, expect=RUN)
    assert outcome(report) == ("insufficient", {"incomplete-run"})
    assert f"seq {dropped}" in report.findings[0].message
    unasked = check(world, records)
    assert (unasked.verdict, unasked.runs, list(unasked.listed)) == ("verified", [], [RUN])


def test_a_refusal_dropped_from_the_middle_of_the_census(world, bank, run):
    kept = [run[0], run[2]]
    bank.anchor(claim={RUN: summary(kept)})
    assert outcome(check(world, bank.section(kept, lineages=[RUN]))) == (
        "invalid",
        {"false-census"},
    )


@pytest.mark.parametrize("claim", [None, slice(2), slice(None, None, -1)])
def test_a_census_that_the_log_contradicts(world, bank, run, claim):
    bank.anchor(claim={RUN: claim and summary(run[claim])})
    assert outcome(check(world, bank.section(lineages=[RUN]))) == ("invalid", {"false-census"})


def test_a_hidden_run_is_caught_by_the_listing_above_it(world, bank, run):
    bank.anchor(claim={RUN: None})
    report = check(world, bank.section(lineages=["bank.example/payments"]))
    assert outcome(report) == ("invalid", {"false-census"})


def test_a_later_node_with_a_counted_seq(world, bank, run):
    bank.anchor()
    old = bank.section([], lineages=[RUN])
    late = bank.step("late", seq=1)
    bank.anchor()
    assert outcome(check(world, old, bank.section([late]))) == ("invalid", {"false-census"})


def test_an_old_census_does_not_cover_a_run_that_went_on(world, bank, run):
    bank.anchor()
    old = bank.section(lineages=[RUN])
    _, last = bank.step("hidden"), bank.step("last")
    bank.anchor()
    for new in bank.section([last]), bank.section([], lineages=[RUN]):
        assert outcome(check(world, new, old, expect=RUN)) == ("insufficient", {"incomplete-run"})
    assert check(world, old, bank.section(lineages=[RUN]), expect=RUN).verdict == "verified"


def test_a_lineage_needs_a_witnessed_census_proof_that_covers_it(world, bank, run):
    bank.anchor()
    unproven = "insufficient", {"no-census"}
    assert outcome(check(world, bank.section(), expect=RUN)) == unproven
    narrow = bank.section(lineages=[RUN])
    assert outcome(check(world, narrow, expect="bank.example/payments")) == unproven
    assert outcome(check(world, narrow, expect="nobody.example")) == unproven
    unwitnessed = bank.section([], lineages=[RUN], cosigners=[])
    assert outcome(check(world, bank.section(), unwitnessed, expect=RUN)) == unproven


def test_a_run_that_does_not_exist(world, bank, run):
    bank.anchor()
    absent = RUN + "0"
    report = check(world, bank.section([], lineages=[absent]), expect=absent)
    assert outcome(report) == ("insufficient", {"no-such-run"})


def test_a_prefix_needs_every_partition_under_it():
    world = make_federation("bank.example", "bank.example/eu", "third.example")
    bank, branch = Owner(world, "bank.example"), Owner(world, "bank.example/eu")
    for owner in bank, branch:
        owner.step("wire")
        owner.anchor()
        owner.anchor()
    own, other = (o.section(o.log, lineages=["bank.example"]) for o in (bank, branch))
    assert outcome(check(world, own, expect="bank.example")) == ("insufficient", {"no-census"})
    report = check(world, own, other, expect="bank.example")
    assert (report.verdict, len(report.runs)) == ("verified", 4)


def test_a_ref_needs_its_whole_ancestry(world, bank, run):
    plan, refusal, wire = run
    bank.anchor()
    expect = [str(wire.ref)]
    assert check(world, bank.section([plan, wire]), expect=expect).verdict == "verified"
    for shown, lacking in ([wire], plan), ([plan, refusal], wire):
        report = check(world, bank.section(shown), expect=expect)
        assert outcome(report) == ("insufficient", {"missing-node"})
        assert report.findings[0].ref == str(lacking.ref)


def test_delegations_are_followed_or_named(world, bank, vendor):
    order = bank.delegate("vendor.example")
    onward = vendor.delegate("third.example", [order], under=order)
    work = delegated_lineage("vendor.example", order.ref.id)
    bank.anchor()
    vendor.anchor()

    def unfollowed(*more):
        report = check(world, bank.section(lineages=[RUN]), *more, expect=RUN)
        assert outcome(report) == ("insufficient", {"delegation-not-followed"})
        return [item.ref for item in report.findings]

    assert unfollowed() == unfollowed(vendor.section()) == [str(order.ref)]
    assert unfollowed(vendor.section(lineages=[work])) == [str(onward.ref)]


@pytest.mark.parametrize("expect", ["", "bank.example//x", "bank.example@sha256:abc"])
def test_a_wrong_target_is_an_error(world, expect):
    with pytest.raises(InvalidInput):
        check(world, expect=expect)
