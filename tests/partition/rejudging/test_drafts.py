"""`policy test` and `replay` on a log, with totals, labels and approval terms."""

from contextlib import suppress
from decimal import Decimal

import pytest

import fednode
from fednode.admission.policy import parse_policy
from fednode.partition.commit import running_totals
from fednode.partition.replay import review
from fednode.peer.directory import init_directory
from tests.support.peers import BANK

CAP = """
[[total]]
name = "paid"
when = 'node.name == "pay"'
add = 'fields.amount'
per = "partition"

[[rule]]
name = "cap"
when = 'node.name == "pay"'
require = 'totals.paid <= 1000'
"""
WEB = "[[label]]\nname = 'web'\nwhen = 'node.name == \"browse\"'\n"
NO_WEB = """
[[rule]]
name = "no-web"
when = 'node.name == "pay"'
require = '!("web" in labels) || approved'

[[clear]]
label = "web"
require = 'true'
"""


@pytest.fixture
def bank(tmp_path):
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as peer:
        yield peer


def pay(bank, run, amount):
    return bank.run(f"{BANK}/{run}").commit("tool", "pay", {"amount": amount})


def changes(found):
    assert not found.not_rechecked
    return [(one.node.ref, one.now) for one in found.differing]


def test_a_draft_adds_up_the_steps_that_it_admits(bank):
    _, second, _, fourth = (pay(bank, *one) for one in enumerate([600, 600, 400, 0.5]))
    assert changes(bank.test_policy(CAP)) == [(second.ref, "refused"), (fourth.ref, "refused")]
    assert changes(bank.test_policy(CAP, lineage=f"{BANK}/1")) == [(second.ref, "refused")]
    assert changes(bank.test_policy(CAP.replace("partition", "run"))) == []


def test_a_window_starts_anew_and_a_clock_that_goes_back_reopens_none(tmp_path, monkeypatch):
    minute = [0]
    monkeypatch.setattr("fednode.peer.open._now", lambda: (30_000_000 + minute[0]) * 60_000_000)
    cap = CAP.replace('per = "partition"', 'window = "minute"')
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as bank:
        bank.set_policy(cap)
        for run, (minute[0], amount) in enumerate([(0, 100), (1, 950), (0, 50)]):
            last = pay(bank, run, amount)
        assert changes(bank.test_policy(cap)) == changes(bank.replay()) == []
        assert changes(bank.test_policy(cap.replace("1000", "999"))) == [(last.ref, "refused")]


def test_a_confined_caller_learns_nothing_of_other_runs_from_a_draft(bank):
    pay(bank, "theirs", 900)
    pay(bank, "ours", 900)
    store, ours = bank.endpoint._peer.coordinator.partition.store, f"{BANK}/ours"
    (page,) = review(store, ours, parse_policy(CAP), ours)
    assert (page.decisions, len(page.nodes)) == (1, 0)


def test_an_erased_amount_leaves_later_sums_unknown(bank):
    bank.erase(pay(bank, "a", 600).ref, ["amount"])
    pay(bank, "b", 500)
    assert len(bank.test_policy(CAP).not_rechecked) == 2


def test_replay_finds_no_fault_in_a_total_that_went_on_past_an_erasure(bank):
    bank.set_policy(CAP)
    pay(bank, "a", 100)
    bank.erase(pay(bank, "b", 200).ref, ["amount"])
    pay(bank, "c", 300)
    assert bank.replay().differing == []


def test_a_drafts_labels_flow_down_the_run_until_they_are_cleared(bank):
    run = bank.run(f"{BANK}/run")
    first = run.commit("tool", "pay")
    run.commit("tool", "browse", parents=[first])
    later = bank.commit(fednode.Proposal("tool", run.lineage, "pay"))
    elsewhere = bank.commit(fednode.Proposal("tool", f"{BANK}/other", "pay", [later]))
    bank.set_policy(NO_WEB)
    run.call("tool", "check", str, clears=["web"])
    run.commit("tool", "pay")
    expected = [(later.ref, "refused"), (elsewhere.ref, "refused")]
    assert changes(bank.test_policy(WEB + NO_WEB)) == expected


def test_the_policy_in_force_changes_nothing_and_a_dropped_label_is_gone(bank):
    bank.set_policy(policy := WEB + NO_WEB + CAP)
    run = bank.run(f"{BANK}/run", actor="agent")
    first = run.commit("tool", "browse")
    with pytest.raises(fednode.Refused) as raised:
        run.commit("tool", "pay", {"amount": 700})
    bank.approve(raised.value.refusal, actor="cfo")
    run.commit("tool", "pay", {"amount": 700})
    run.commit("tool", "pay", {"amount": 1}, parents=[])
    with suppress(fednode.Refused):
        pay(bank, "other", 700)
    assert first.envelope.labels
    assert changes(bank.test_policy(policy)) == changes(bank.replay()) == []
    assert changes(bank.test_policy(NO_WEB + CAP)) == [(raised.value.refusal.ref, "admitted")]


@pytest.mark.parametrize(
    ("function", "lie", "why"),
    [
        ("sum_after", running_totals.StoredSum(Decimal(0)), "plus its amount"),
        ("last_in", None, "of its time"),
    ],
)
def test_replay_finds_a_wrong_tally(bank, monkeypatch, function, lie, why):
    bank.set_policy(CAP)
    pay(bank, "a", 600)
    monkeypatch.setattr(running_totals, function, lambda *_: lie)
    step = pay(bank, "b", 600)
    (found,) = bank.replay().differing
    assert found.node == step
    assert why in found.why


@pytest.mark.parametrize(
    ("terms", "refused"),
    [
        ("approval_expires = '1d'\napprover = 'approver.actor == \"cfo\"'", []),
        ("approvals = 2", ["tool"]),
        ("approver = '\"risk\" in approver.roles'", ["approval", "tool"]),
    ],
)
def test_a_drafts_terms_apply_to_the_approvals_on_record(bank, terms, refused):
    asks = "[[rule]]\nname = 'ask'\nwhen = 'tool_call'\nrequire = 'approved'\n"
    bank.set_policy(asks)
    with suppress(fednode.Refused):
        pay(bank, "run", 1)
    bank.approve(next(bank.waiting()), actor="cfo")
    pay(bank, "run", 1)
    assert [one.node.kind for one in bank.test_policy(asks + terms).differing] == refused
