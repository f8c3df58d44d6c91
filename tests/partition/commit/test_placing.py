"""The peer finds parents and approvals for a caller that keeps no state."""

import pytest

import fednode
from fednode import Proposal
from fednode.errors import KeyConflict
from fednode.partition.commit import placing
from fednode.peer.directory import init_directory
from fednode.sdk.client.client import in_run
from fednode.sdk.run.outcomes import outcome_for
from tests.support.peers import BANK

RUN = f"{BANK}/run"
POLICY = """
[[label]]
name = "web"
when = 'node.name == "browse"'
[[rule]]
name = "large"
when = 'node.name == "pay"'
require = 'fields.amount <= 100 || approved'
[[rule]]
name = "no-web"
when = 'node.name == "mail"'
require = '!("web" in labels)'
[[rule]]
name = "handing-over"
when = 'node.kind == "delegation" && node.name == "big"'
require = 'approved'
[[gate]]
from = "default"
to = "*"
[[gate]]
from = "default"
to = "vault"
require = "approved"
"""


@pytest.fixture
def bank(tmp_path):
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as peer:
        peer.set_policy(POLICY)
        yield peer
        peer.disclose(RUN, out=tmp_path / "bundle", reveal_all=True)
        report = fednode.verify(tmp_path / "bundle", trust=tmp_path / "bank/federation.txt")
        assert report.verdict == "verified", report.findings


def send(bank, name, kind="tool", lineage=RUN, **keys):
    wire = Proposal(kind, lineage, name, **{"actor": "agent", **keys}).encode()
    wire.peer_places = True
    return bank.send([wire])[0]


def pay(bank, amount=500, **keys):
    return send(bank, "pay", fields={"amount": amount}, **keys)


def end(bank, step):
    return bank.commit(outcome_for(step.node, "ok"))


def ancestors(bank, step):
    return {one.ref for one in bank.query(ancestors_of=step.node)}


def test_a_step_follows_all_the_work_before_it(bank):
    first, second, third = (send(bank, "read") for _ in range(3))
    outcomes = [end(bank, second), end(bank, first), end(bank, third)]
    for amount in range(200, 206):
        assert pay(bank, amount).is_refusal
    last = send(bank, "sum")
    assert last.node.parents == [one.ref for one in outcomes]
    closed = send(bank, "close", kind="close")
    assert closed.node.parents == [last.node.ref]


def test_labels_follow_unless_parents_are_named(bank):
    before = send(bank, "mail")
    send(bank, "browse")
    assert send(bank, "mail").refused().rules == ["no-web"]
    assert not send(bank, "mail", parents=[before.node]).is_refusal
    assert send(bank, "mail").is_refusal


def test_a_resend_is_the_same_node_however_the_run_has_grown(bank):
    send(bank, "browse")
    first = pay(bank, 5, key="one")
    send(bank, "read")
    again = pay(bank, 5, key="one")
    assert (again.node.ref, again.replayed) == (first.node.ref, True)
    with pytest.raises(KeyConflict, match="fields"):
        pay(bank, 6, key="one")


@pytest.mark.parametrize("key", ["one", "other"])
@pytest.mark.parametrize("names_parents", [False, True])
def test_an_approved_repeat_is_admitted_once(bank, key, names_parents):
    start = send(bank, "read")
    where = {"parents": [start.node]} if names_parents else {}
    refused = pay(bank, key="one", **where)
    meanwhile = end(bank, send(bank, "read"))
    assert pay(bank, key=key, **where).node.ref == refused.node.ref
    assert [one.ref for one in bank.waiting()] == [refused.node.ref]
    approval = bank.approve(refused.node, actor="cfo")
    assert pay(bank, 501, **where).is_refusal
    assert pay(bank, actor="other", **where).is_refusal
    retry = pay(bank, key=key, **where)
    assert retry.node.parents == [start.node.ref, approval.ref]
    resent = pay(bank, key=key, **where)
    assert (resent.node.ref, resent.replayed) == (retry.node.ref, True)
    assert in_run(bank, RUN, key=key, last_attempt=True)[0].ref == retry.node.ref
    assert pay(bank, key="one", **where).is_refusal == (key != "one")
    assert pay(bank, **where).is_refusal
    assert {meanwhile.ref, retry.node.ref} <= ancestors(bank, send(bank, "sum"))


def test_an_approval_does_not_cover_a_later_label(bank):
    refused = pay(bank, key="one")
    bank.approve(refused.node, actor="cfo")
    send(bank, "browse")
    again = pay(bank, key="one")
    assert again.is_refusal and again.node.ref != refused.node.ref
    bank.approve(again.node, actor="cfo")
    assert pay(bank, key="one").admitted().envelope.labels == [f"{BANK}:web"]


def test_an_approval_without_the_runs_labels_is_not_borrowed(bank):
    send(bank, "browse")
    bank.approve(pay(bank, parents=[]).node, actor="cfo")
    assert pay(bank).is_refusal


def test_a_denied_step_is_not_asked_again(bank):
    refused = pay(bank)
    bank.deny(refused.node, actor="cfo", note="no")
    send(bank, "browse")
    again = pay(bank)
    assert (again.node.ref, again.refused().note) == (refused.node.ref, "no")
    assert not list(bank.waiting())


def test_a_looser_policy_admits_a_repeat_and_ends_the_wait(bank):
    pay(bank, key="one")
    bank.set_policy("rule = []")
    assert not pay(bank, key="one").is_refusal
    assert not list(bank.waiting())


@pytest.mark.parametrize("zone", ["payments", "vault"])
def test_a_late_outcome_does_not_take_the_run_back_to_its_zone(bank, zone):
    slow = send(bank, "browse")
    move = {"kind": "zone_transition", "record": {"destination": zone}}
    if (moved := send(bank, "move", **move)).is_refusal:
        bank.approve(moved.node, actor="cfo")
        send(bank, "read")
        send(bank, "move", **move).admitted()
    end(bank, slow)
    step = send(bank, "read").admitted()
    assert (step.zone, step.envelope.labels) == (zone, [f"{BANK}:web"])


def test_delegated_work_follows_its_delegation(bank):
    terms = {"kind": "delegation", "record": {"scope": ["look*"], "expires": "1h"}}
    bank.approve(send(bank, "big", **terms).node, actor="cfo")
    assert send(bank, "big", kind="delegation", record={"scope": ["*"]}).is_refusal
    order = send(bank, "big", **terms).admitted()
    job = bank.accept(order).lineage
    assert send(bank, "pay", lineage=job, fields={"amount": 1}).refused().rules == ["builtin:scope"]
    assert send(bank, "lookup", lineage=job).admitted().parents == [order.ref]
    reply = send(bank, "big", kind="reply", lineage=job).admitted()
    assert bank.run(RUN).receive(reply).record["status"] == "ok"


def move_to(bank, zone):
    return send(bank, "move", kind="zone_transition", record={"destination": zone}).admitted()


def test_a_zone_is_kept_when_its_steps_are_out_of_sight(bank, monkeypatch):
    monkeypatch.setattr(placing, "_LOOK_BACK", 4)
    slow = send(bank, "browse")
    move_to(bank, "payments")
    for _ in range(5):
        assert send(bank, "mail").is_refusal
    end(bank, slow)
    assert send(bank, "read").admitted().zone == "payments"


def test_an_observed_step_follows_its_run(bank):
    send(bank, "browse")
    moved = move_to(bank, "payments")
    seen = send(bank, "search", observed=True, key="seen").node
    assert seen.parents == [moved.ref]
    assert send(bank, "read").admitted().zone == "payments"
    assert send(bank, "search", observed=True, key="seen").node.ref == seen.ref


@pytest.mark.parametrize("key", ["0", "other"])
def test_an_approval_is_found_behind_many_refusals(bank, monkeypatch, key):
    monkeypatch.setattr(placing, "MOST_REPEATED", 3)
    refused = [pay(bank, 200 + number, key=str(number)).node for number in range(6)]
    assert pay(bank, 200, key="0").node.ref == refused[0].ref
    approval = bank.approve(refused[0], actor="cfo")
    assert approval.ref in pay(bank, 200, key=key).admitted().parents
    assert pay(bank, 200).is_refusal


def test_a_key_spends_its_own_approval(bank):
    mine = pay(bank, key="one").node
    other = bank.send(
        [Proposal("tool", RUN, "pay", fields={"amount": 500}, actor="agent").encode()]
    )[0]
    approval, _ = (bank.approve(one, actor="cfo") for one in (mine, other.node))
    assert approval.ref in pay(bank, key="one").admitted().parents


def test_a_bound_run_keeps_its_order_and_its_zone(bank):
    edges = {"pay": ["browse"], "move": ["pay"], "read": ["move"]}
    bank.run(
        RUN, topology={"nodes": ["browse", *edges], "parentEdges": edges, "terminalNode": "read"}
    )
    end(bank, send(bank, "browse"))
    bank.approve(pay(bank).node, actor="cfo")
    slow = pay(bank)
    move_to(bank, "payments")
    end(bank, slow)
    assert send(bank, "read").admitted().zone == "payments"
