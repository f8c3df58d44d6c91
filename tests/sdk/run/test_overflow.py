"""A step that ran gets its outcome, even past a header's limits, and no step then follows it."""

import pytest

import fednode
from fednode import Proposal
from fednode.graph.proposal import OVERFLOW
from fednode.graph.validate import MAX_SET_ITEMS
from tests.support.audited import only_served
from tests.support.sites import rejected

on_both = pytest.mark.parametrize("site", ["embedded", "served"], indirect=True)


def labels(count, stem="doc"):
    return [f"{stem}:{number}" for number in range(count)]


def check_closed(bank, run, outcome):
    """No way leads past the outcome, and the run can still be read and closed."""
    other = f"{run.lineage}-other"
    note = bank.commit(
        Proposal("close", f"{other}/note", "close", [outcome], record={"status": "x"})
    )
    for follow in (
        lambda: run.call("tool", "send", pytest.fail),
        lambda: bank.run(run.lineage, actor="agent").commit("tool", "later"),
        lambda: bank.commit(Proposal("tool", run.lineage, "with-no-parent")),
        lambda: bank.commit(Proposal("tool", other, "elsewhere", [outcome])),
        lambda: bank.commit(Proposal("tool", other, "through-a-note", [note])),
        lambda: run.delegate("hand-on"),
    ):
        with rejected(bank, "limit-exceeded", "no rule could see"):
            follow()
    bank.commit(Proposal("tool", other, "unrelated", labels=labels(MAX_SET_ITEMS)))
    bank.commit(Proposal("close", run.lineage, "close", [outcome], record={"status": "done"}))


@on_both
@pytest.mark.parametrize(("before", "added"), [(1024, 1), (1023, 2), (1000, 100), (0, 2000)])
def test_labels_of_its_own(bank, run, site, tmp_path, before, added):
    with run.step("tool", "read", labels=labels(before)) as step:
        step.label(*labels(added, "new"))
        step.output(text="kept")
    assert (step.outcome.record["status"], step.outcome.fields) == ("ok", {"text": "kept"})
    assert len(step.outcome.envelope.labels) == MAX_SET_ITEMS
    assert set(step.node.envelope.labels) <= set(step.outcome.envelope.labels)
    check_closed(bank, run, step.outcome)
    bank.disclose(run.lineage, out=tmp_path / "run.fedproof")
    report = fednode.verify(tmp_path / "run.fedproof", trust=site.peers.manifest)
    assert report.verdict == "verified", report.findings


@on_both
def test_a_run_that_is_just_full_goes_on(run):
    with run.step("tool", "read", labels=labels(1023)) as step:
        step.label("last", "doc:0")
    assert run.call("tool", "next", lambda: 1) == 1


@on_both
def test_a_step_that_declares_one_too_many_does_not_run(bank, run):
    run.commit("tool", "read", labels=labels(1024))
    with rejected(bank, "limit-exceeded"):
        run.call("tool", "more", pytest.fail, labels=["new"])
    assert run.call("tool", "next", lambda: 1) == 1


@on_both
def test_an_outcome_that_is_sent_again_is_the_same(bank, run):
    step = run.commit("tool", "read", labels=labels(1020))
    outcome = Proposal("outcome", run.lineage, "read", [step], key="o", labels=labels(9, "new"))
    assert bank.commit(outcome) == bank.commit(outcome)


@on_both
@pytest.mark.parametrize("ending", ["block", "error", "operator"])
def test_labels_of_inner_steps(bank, run, ending):
    outer = run.step("tool", "outer")
    outer.begin()
    for stem in "ab":
        run.commit("tool", stem, parents=[outer.ref], labels=labels(600, stem))
    if ending == "operator":
        outcome = bank.resolve(outer.ref, "ok")
    else:
        outer.end(ValueError() if ending == "error" else None)
        outcome = outer.outcome
    assert f"{bank.partition}:{OVERFLOW}" in outcome.envelope.labels
    check_closed(bank, run, outcome)


@on_both
@pytest.mark.parametrize("before", [1000, 1024])
@pytest.mark.parametrize("status", ["ok", "failed"])
def test_labels_that_an_operator_cannot_know(bank, run, before, status):
    step = run.step("tool", "read", labels=labels(before))
    step.begin()
    for stem in "ab":
        step.label(*labels(600, stem))
    check_closed(bank, run, bank.resolve(step.ref, status))


@on_both
@pytest.mark.parametrize("before", [1000, 1024])
def test_labels_of_a_cancelled_step(bank, run, before):
    with pytest.raises(KeyboardInterrupt), run.step("tool", "read", labels=labels(before)) as step:
        step.label(*labels(100, "new"))
        raise KeyboardInterrupt
    with rejected(bank, "limit-exceeded", "no rule could see"):
        run.call("tool", "send", pytest.fail)


@on_both
def test_labels_of_a_claimed_step(bank, run):
    with bank.claim(run.enqueue("tool", "read", labels=labels(1024)), actor="worker") as step:
        step.label("new")
    check_closed(bank, run, step.outcome)


@on_both
def test_zones(bank, run):
    """Closes are not judged, so they can gather zones that no gate joins."""

    def gathered(stem):
        lineage, names = f"{run.lineage}-{stem}", labels(600, stem)
        roots = [Proposal("tool", lineage, "t", [], zone=name, key=name) for name in names]
        end = Proposal("close", lineage, "close", names, record={"status": "done"})
        return bank.commit_many([*roots, end])[-1]

    parents = [run.commit("tool", "join"), gathered("a"), gathered("b")]
    outcome = bank.commit(Proposal("outcome", run.lineage, "join", parents))
    assert outcome.envelope.labels == [f"{bank.partition}:{OVERFLOW}"]
    check_closed(bank, run, outcome)


@only_served
@pytest.mark.parametrize("is_full", [False, True])
def test_another_partition_takes_no_step_past_its_own_lost_labels(bank, run, site, is_full):
    vendor, theirs = site.vendor, f"{site.vendor.partition}/{run.lineage.rpartition('/')[2]}"
    shared = {"share_with": [bank.partition]}
    read = [
        vendor.commit(Proposal("tool", f"{theirs}-{stem}", "t", labels=labels(600, stem), **shared))
        for stem in "ab"
    ]
    # With these and the label for each crossing, the step leaves no room for the mark.
    own = labels(MAX_SET_ITEMS - 2 if is_full else 0)
    asked = run.commit("tool", "ask", labels=own, share_with=[vendor.partition])
    back = vendor.commit(Proposal("tool", f"{theirs}-back", "t", [asked], **shared))
    parents = [run.commit("tool", "join", parents=[asked, back]), *read]
    outcome = bank.commit(
        Proposal("outcome", run.lineage, "join", parents, share_with=[vendor.partition])
    )
    with rejected(vendor, "limit-exceeded", "no rule could see"):
        vendor.commit(Proposal("tool", theirs, "send", [outcome]))
