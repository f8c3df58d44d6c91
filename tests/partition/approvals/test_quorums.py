"""Quorums, approvers, expiries and denials at a real peer, whose log must then verify."""

import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pytest

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.errors import AlreadyRecorded, Forbidden, InvalidInput, NotApproved, StorageFailure
from fednode.graph.times import SECOND
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory
from fednode.store.store import Store
from fednode.store.tables.backlog import OF_APPROVALS
from fednode.structure.contract import parse_contract
from fednode.v1 import api_pb2 as api
from tests.support import sites
from tests.support.governed import race, refusal
from tests.support.governed_plans import node, plan_of
from tests.support.peers import BANK

RUN = f"{BANK}/payments/run-1"
HOUR = 3600 * SECOND


def rule(terms="", name="large", above=1000):
    return (
        f"[[rule]]\nname = '{name}'\nwhen = 'node.name == \"wire\"'\n"
        f"require = 'fields.amount <= {above} || approved'\n{terms}\n"
    )


TWO = rule("approvals = 2")
EXPIRING = rule("approval_expires = '1h'")
TIERED = rule() + rule("approver = 'approver.actor == \"cfo\"'", "huge", 10_000)


@dataclass
class Clock:
    now: int


@pytest.fixture
def clock(monkeypatch):
    clock = Clock(time.time_ns() // 1000 - 24 * HOUR)
    monkeypatch.setattr("fednode.peer.open._now", lambda: clock.now)
    return clock


@pytest.fixture
def home(tmp_path):
    return LocalFederation(tmp_path, [BANK])[BANK]


@pytest.fixture
def peer(home, clock):
    with fednode.open(home) as peer:
        yield peer
        assert not peer.replay().differing
        verified(peer, home, BANK, reveal_all=True)
    assert not fsck(PeerDirectory.load(home), FsckReport()).problems


def verified(peer, home, target, **options):
    proof = home.parent / "proof.fedproof"
    proof.unlink(missing_ok=True)
    peer.disclose(target, out=proof, **options)
    report = fednode.verify(proof, trust=home / "federation.txt")
    assert report.verdict == "verified", report.findings
    return report


def wire(amount=5000, parents=(), lineage=RUN, **options):
    return Proposal("tool", lineage, "wire", parents, {"amount": amount}, actor="agent", **options)


def refused(peer, amount=5000, lineage=RUN):
    with pytest.raises(fednode.Refused) as raised:
        peer.commit(wire(amount, lineage=lineage))
    return raised.value.refusal


def retry(peer, no, key=""):
    proposal = wire(no.fields["amount"], lineage=no.lineage).encode()
    proposal.retry_of.append(no.ref)
    proposal.key = key
    return peer.send([proposal])[0].node


def deny(peer, no, actor=None):
    return peer.commit(Proposal("denial", no.lineage, "deny", [no], {"note": "no"}, actor=actor))


def standing(peer, no):
    return peer.endpoint.call(api.ReadStandingRequest(refusal=no.ref), api.ReadStandingResponse)


def stands(peer, no, state, given=0, needed=0):
    found = standing(peer, no)
    assert (found.state, found.given, found.needed) == (state, given, needed)
    waiting = list(peer.waiting())
    assert (no in waiting) == (no in peer.waiting(no.lineage)) == (state == "waiting")
    assert peer.status()["waiting"] == len(waiting)


@contextmanager
def governed(peer, policy):
    peer.set_policy(policy)
    try:
        yield
    finally:
        peer.set_policy(sites.POLICY)


def test_two_approvers_admit_one_retry(peer):
    peer.set_policy(TWO)
    no = refused(peer)
    stands(peer, no, "waiting", 0, 2)
    refusal(peer.approve, no, actor="agent", by="builtin:approval")
    first = peer.approve(no, actor="ada")
    with pytest.raises(AlreadyRecorded, match="every approval that 'ada' could give"):
        peer.approve(no, actor="ada")
    stands(peer, no, "waiting", 1, 2)
    with pytest.raises(NotApproved, match="has 1 of the 2 approvals"):
        retry(peer, no)
    assert not refusal(peer.commit, wire(parents=[first]), by="large").record["approvable"]

    second = peer.approve(no, actor="bob")
    stands(peer, no, "approved", 2, 2)
    with pytest.raises(AlreadyRecorded):
        peer.approve(no, actor="cy")
    step = retry(peer, no, "once")
    assert (step.kind, list(step.parents)) == ("tool", [first.ref, second.ref])
    assert retry(peer, no, "once") == step
    stands(peer, no, "used")
    assert standing(peer, no).approvers == ["ada", "bob"]
    with pytest.raises(NotApproved):
        retry(peer, no)
    for approval in (first, second):
        refusal(peer.commit, wire(parents=[approval]), by="large")
    for late in (peer.approve, lambda no, actor: deny(peer, no, actor)):
        with pytest.raises(AlreadyRecorded, match="has been admitted"):
            late(no, actor="cy")


def test_to_name_one_approval_as_a_parent_is_to_name_all(peer):
    peer.set_policy(TWO)
    no = refused(peer)
    first, second = (peer.approve(no, actor=one) for one in ("ada", "bob"))
    step = peer.commit(wire(parents=[second], key="raw"))
    assert list(step.parents) == [second.ref, first.ref]
    assert peer.commit(wire(parents=[second], key="raw")) == retry(peer, no, "raw") == step


def test_approvals_of_two_attempts_do_not_add_up(peer):
    peer.set_policy(TWO)
    approvals = [peer.approve(refused(peer), actor=one) for one in ("ada", "bob")]
    again = refusal(peer.commit, wire(parents=approvals), by="large")
    third = peer.approve(again, actor="cy")
    refusal(peer.commit, wire(parents=[*approvals, third]), by="large")


@pytest.mark.parametrize("run_labels", [False, True])
def test_a_step_that_follows_spent_approvals_is_held_to_its_own(peer, clock, run_labels):
    peer.set_policy(rule("approvals = 2\napproval_expires = '1h'"))
    first = refused(peer)
    spent = [peer.approve(first, actor=one) for one in ("ada", "bob")]
    retry(peer, first)
    no = refusal(peer.commit, wire(parents=spent, run_labels=run_labels), by="large")
    expired = [peer.approve(no, actor=one) for one in ("ada", "bob")]
    clock.now += HOUR
    peer.commit(Proposal("tool", RUN, "read"))
    clock.now -= HOUR
    with pytest.raises(NotApproved, match="clock went back"):
        peer.commit(wire(parents=[*spent, *expired], run_labels=run_labels))
    given = [peer.approve(no, actor=one) for one in ("ada", "bob")]
    step = peer.commit(wire(parents=[*spent, given[0]], run_labels=run_labels))
    assert list(step.parents) == [one.ref for one in (*spent, *given)]


def test_a_refusal_waits_until_every_failed_rule_is_met(peer):
    peer.set_policy(TIERED)
    no = refused(peer, 20_000)
    peer.approve(no, actor="ada")
    stands(peer, no, "waiting", 0, 1)
    with pytest.raises(AlreadyRecorded):
        peer.approve(no, actor="bob")
    peer.approve(no, actor="cfo")
    assert retry(peer, no).kind == "tool"


def test_an_approver_sees_the_refused_step(peer):
    who = 'approver.actor == "cfo" || (fields.amount <= 10000 && !("pii" in labels))'
    peer.set_policy(rule(f"approver = '{who}'"))
    source = peer.commit(Proposal("tool", RUN, "read", labels=["pii"]))
    for no in (refused(peer, 20_000), refusal(peer.commit, wire(parents=[source]), by="large")):
        rejection = refusal(peer.approve, no, actor="ada", by="builtin:approver")
        assert "'large'" in rejection.record["failures"][0]["reason"]
        stands(peer, no, "waiting", 0, 1)
        peer.approve(no, actor="cfo")
        stands(peer, no, "approved", 1, 1)
    small = refused(peer)
    peer.approve(small, actor="ada")
    assert retry(peer, small).kind == "tool"


def test_an_expired_approval_can_be_given_again(peer, clock):
    peer.set_policy(rule("approvals = 2\napproval_expires = '1h'"))
    no = refused(peer)
    old = peer.approve(no, actor="ada")
    clock.now += HOUR // 2
    kept = peer.approve(no, actor="bob")
    assert standing(peer, no).expires == clock.now + HOUR // 2
    clock.now += HOUR // 2 - 1
    stands(peer, no, "approved", 2, 2)
    clock.now += 1
    assert peer.status()["waiting"] == 1
    stands(peer, no, "waiting", 1, 2)
    refusal(peer.commit, wire(parents=[old]), by="large")
    new = peer.approve(no, actor="ada")
    assert list(retry(peer, no).parents) == [kept.ref, new.ref]
    refusal(peer.commit, wire(parents=[old]), by="large")
    clock.now += 2 * HOUR
    stands(peer, no, "used")


def failed_retry(peer, no):
    with pytest.raises(NotApproved):
        retry(peer, no)


@pytest.mark.parametrize(
    "notice",
    [
        lambda peer, _: peer.status(),
        lambda peer, _: peer.commit(Proposal("tool", f"{BANK}/other", "read")),
        failed_retry,
    ],
    ids=["status", "commit", "retry"],
)
def test_a_clock_that_goes_back_revives_no_approval(home, clock, notice):
    with fednode.open(home) as peer:
        peer.set_policy(EXPIRING)
        no = refused(peer)
        approval = peer.approve(no, actor="ada")
        clock.now += HOUR
        notice(peer, no)
    clock.now -= HOUR
    with fednode.open(home) as peer:
        stands(peer, no, "waiting", 0, 1)
        failed_retry(peer, no)
        with pytest.raises(NotApproved, match="clock went back"):
            peer.commit(wire(parents=[approval]))
        peer.approve(no, actor="ada")
        assert retry(peer, no).kind == "tool"


def test_a_peer_that_cannot_write_still_tells_of_an_expiry(peer, clock, monkeypatch):
    def full(*_):
        raise StorageFailure("the disk is full")

    peer.set_policy(EXPIRING)
    no = refused(peer)
    peer.approve(no, actor="ada")
    clock.now += HOUR
    with monkeypatch.context() as failing:
        failing.setattr(Store, "write", full)
        assert (standing(peer, no).state, peer.status()["waiting"]) == ("waiting", 0)
    stands(peer, no, "waiting", 0, 1)


@pytest.mark.parametrize("role", OF_APPROVALS)
def test_fsck_finds_a_mark_of_approvals_on_the_wrong_node(home, clock, role):
    with fednode.open(home) as peer:
        peer.set_policy(EXPIRING)
        for _ in range(2):
            clock.now += HOUR
            peer.approve(refused(peer), actor="ada")
    directory = PeerDirectory.load(home)
    assert not fsck(directory, FsckReport()).problems
    with closing(sqlite3.connect(home / "store.sqlite")) as database, database:
        database.execute(f"UPDATE marks SET position = 0 WHERE role = '{role}'")
    assert f"the mark '{role}'" in str(fsck(directory, FsckReport()).problems)


def test_the_policy_at_the_retry_sets_the_terms(peer, clock):
    peer.set_policy(rule())
    no = refused(peer)
    approval = peer.approve(no, actor="ada")
    peer.set_policy(TWO)
    stands(peer, no, "waiting", 1, 2)
    refusal(peer.commit, wire(parents=[approval]), by="large")
    peer.set_policy(rule("approvals = 2", "renamed"))
    refusal(peer.commit, wire(parents=[approval]), by="renamed")
    peer.set_policy(EXPIRING)
    stands(peer, no, "approved", 1, 1)
    clock.now += HOUR
    stands(peer, no, "waiting", 0, 1)
    peer.set_policy(rule())
    stands(peer, no, "approved", 1, 1)
    assert retry(peer, no).kind == "tool"


@pytest.mark.parametrize("given", [0, 1, 2])
def test_a_denial_ends_the_wait_for_good(peer, clock, given):
    peer.set_policy(rule("approvals = 2\napproval_expires = '1h'"))
    no = refused(peer)
    approvals = [peer.approve(no, actor=one) for one in ("ada", "bob")[:given]]
    denial = deny(peer, no, "risk")
    stands(peer, no, "denied")
    assert standing(peer, no).ended_by.header == denial.header.raw
    failed_retry(peer, no)
    for approval in approvals:
        assert not refusal(peer.commit, wire(parents=[approval]), by="large").record["approvable"]
    for again in (peer.approve, lambda no, actor: deny(peer, no, actor)):
        with pytest.raises(AlreadyRecorded, match="already denied"):
            again(no, actor="cy")
    clock.now += HOUR
    peer.set_policy(rule())
    stands(peer, no, "denied")


def test_what_else_ends_a_wait(peer):
    peer.set_policy(TWO + "[[rule]]\nname = 'never'\nrequire = 'node.name != \"drop\"'")
    final = refusal(peer.commit, Proposal("tool", RUN, "drop"), by="never")
    stands(peer, final, "final")
    with pytest.raises(InvalidInput, match="nothing to deny"):
        deny(peer, final)
    closed, erased, short = (refused(peer, 5000 + n, f"{RUN}{n}") for n in range(3))
    for no in (closed, erased, short):
        peer.approve(no, actor="ada")
    peer.commit(Proposal("close", closed.lineage, "close"))
    stands(peer, closed, "closed")
    with pytest.raises(AlreadyRecorded, match="run has ended"):
        deny(peer, closed)
    peer.erase(erased.ref, fields=["amount"])
    stands(peer, erased, "erased")
    assert deny(peer, short).actor == "owner"


def test_a_bound_plan_does_not_get_round_a_quorum(peer):
    peer.set_policy(TWO)
    plan = plan_of(node("wire", "human_gate"))
    peer.commit(Proposal("binding", RUN, parse_contract(plan).digest, fields={"plan": plan}))
    no = refused(peer)
    first = peer.approve(no, actor="ada")
    refusal(peer.commit, wire(parents=[first]), by="large")
    peer.approve(no, actor="bob")
    assert len(peer.commit(wire(parents=[first])).parents) == 2


def test_roles_and_the_right_to_deny_come_from_the_token(served, lineage, tmp_path):
    bank = served.bank

    def holder(scope, actor, **options):
        bank.create_token(scope, actor, out=tmp_path / actor, **options)
        return fednode.connect(tmp_path / actor)

    # Such a token could give two approvals, under two names.
    with pytest.raises(InvalidInput):
        bank.create_token("approver", "", out=tmp_path / "anyone")
    with (
        governed(bank, rule("approvals = 2\napprover = '\"risk\" in approver.roles'")),
        holder("approver", "ada", roles=["risk"]) as ada,
        holder("approver", "bob") as bob,
        holder("agent", "agent") as agent,
        holder("agent", "other") as other,
    ):
        no = refused(agent, lineage=lineage)
        refusal(bob.approve, no, by="builtin:approver")
        assert ada.approve(no).header.core.approval.roles == ["risk"]
        for forbidden in (lambda: ada.approve(no, actor="eve"), lambda: deny(other, no)):
            with pytest.raises(Forbidden):
                forbidden()
        assert deny(agent, no).actor == "agent"
        assert deny(bob, refused(agent, lineage=lineage)).actor == "bob"


def test_racing_approvers_retries_and_denials(bank, lineage):
    with governed(bank, TWO):
        no = refused(bank, lineage=lineage)
        given = race(8, lambda number: bank.approve(no, actor=f"approver-{number % 4}"))
        assert len({one.actor for one in given if isinstance(one, fednode.Node)}) == 2
        assert sum(isinstance(one, AlreadyRecorded) for one in given) == 6
        ends = race(8, lambda number: retry(bank, no) if number % 2 else deny(bank, no, "risk"))
        assert sum(isinstance(one, fednode.Node) for one in ends) == 1


def test_a_run_goes_on_once_it_has_its_quorum(peer):
    peer.set_policy(TWO)
    run = peer.run(RUN, actor="agent")
    run.commit("tool", "read", labels=["pii"])

    def pay():
        return run.call("tool", "wire", lambda amount: amount, {"amount": 5000})

    no = refusal(pay, by="large")
    peer.approve(no, actor="ada")
    refusal(pay, by="large")
    peer.approve(no, actor="bob")
    assert pay() == 5000
    refusal(pay, by="large")


def test_a_bundle_brings_what_its_approvals_are_judged_by(peer, home):
    peer.set_policy(rule())
    no = refused(peer)
    peer.set_policy(TWO + "approver = 'fields.amount < 9000'\n" + rule(name="other", above=9000))
    first, _ = (peer.approve(no, actor=one) for one in ("ada", "bob"))
    step = retry(peer, no)
    for shown in (first, step):
        assert shown.ref in verified(peer, home, shown.ref, reveal_all=True).rechecked_refs
        assert shown.ref not in verified(peer, home, shown.ref).rechecked_refs
    only_tools = verified(peer, home, RUN, reveal_all=True, kinds=["tool"])
    assert step.ref in only_tools.rechecked_refs


@pytest.mark.parametrize("approver", ["true", "fields.amount > 0"])
def test_a_large_body_that_is_away_holds_up_nothing_else(peer, home, clock, approver):
    policy = rule(f"approval_expires = '1h'\napprover = '{approver}'")
    peer.set_policy(policy)
    fields = {"amount": 5000, "scan": "x" * 2**21}
    no = refusal(peer.commit, Proposal("tool", RUN, "wire", [], fields, actor="agent"), by="large")
    peer.approve(no, actor="ada")
    objects = home / "objects"
    away = objects.rename(home / "away")
    clock.now += HOUR
    peer.commit(Proposal("tool", f"{BANK}/other", "read"))
    peer.set_policy(policy + rule(name="other"))
    assert peer.status()["waiting"] == 1
    if approver == "true":
        peer.commit(Proposal("approval", RUN, "approve", [no], actor="ada"))
        assert standing(peer, no).state == "approved"
    deny(peer, no)
    away.rename(objects)
