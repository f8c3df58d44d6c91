from contextlib import suppress
from dataclasses import replace

import pytest

import fednode
from fednode import Proposal
from tests.support.governed import policy, refusal  # noqa: F401
from tests.support.sites import rejected


@pytest.fixture
def sent():
    return []


@pytest.fixture
def wire(sent):
    def send(amount):
        sent.append(amount)
        return len(sent)

    return lambda run, amount=5000: run.call("tool", "wire", send, {"amount": amount})


def test_an_approval_admits_one_retry_of_what_was_refused(bank, run, wire, sent):
    refused = refusal(wire, run)
    assert [one.fields for one in bank.waiting(run.lineage)] == [{"amount": 5000}]
    refusal(bank.approve, refused, actor="agent", by="builtin:approval")
    refusal(bank.approve, refused, by="builtin:approval")
    bank.approve(refused, actor="ada")
    assert list(bank.waiting(run.lineage)) == []
    with rejected(bank, "already-recorded"):
        bank.approve(refused, actor="bob")
    refusal(wire, run, 5001)
    assert wire(run) == 1
    refusal(wire, run)
    assert sent == [5000]


def test_no_approval_overrides_a_rule_that_ignores_it(bank, run):
    refused = refusal(run.commit, "tool", "publish", labels=["pii"], by="no-pii-out")
    assert list(bank.waiting(run.lineage)) == []
    refusal(bank.approve, refused, actor="ada", by="builtin:approval")


@pytest.mark.parametrize("site", ["served"], indirect=True)
def test_only_an_approvers_token_approves(bank, run, wire, tmp_path):
    refused = refusal(wire, run)

    def approve(scope, actor):
        bank.create_token(scope, actor, out=tmp_path / "token")
        with fednode.connect(tmp_path / "token") as peer:
            return peer.approve(refused)

    for scope in ("agent", "operator"):
        bank.create_token(scope, "ada", out=tmp_path / scope)
        with fednode.connect(tmp_path / scope) as peer, rejected(bank, "forbidden"):
            peer.approve(refused)
    refusal(approve, "approver", "agent", by="builtin:approval")
    assert approve("approver", "ada").actor == "ada"


def test_a_later_run_commits_the_retry_once(bank, lineage, wire, sent):
    def program():
        run = bank.run(lineage, actor="agent")
        return run.call("prompt", "plan", str), wire(run), run.commit("tool", "after")

    refused = refusal(program)
    assert refusal(program) == refused
    bank.approve(refused, actor="ada")
    assert program() == program()
    assert sent == [5000]


def test_steps_in_between_stay_among_the_ancestors(bank, lineage, wire, sent):
    def program():
        run = bank.run(lineage, actor="agent")
        run.call("prompt", "plan", str)
        refused = refusal(wire, run)
        run.call("tool", "ask", lambda: bank.approve(refused, actor="ada").ref)
        return wire(run), run.commit("tool", "after")

    first = program()
    assert "ask" in [node.name for node in bank.query(ancestors_of=first[1])]
    assert (program(), sent) == (first, [5000])


@pytest.mark.parametrize("approved", [[0, 1], [1, 0]])
@pytest.mark.parametrize("tries", [2, 3])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_spare_approval_does_not_repeat_an_effect(
    bank, lineage, wire, sent, approved, tries, is_late
):
    def program(tries):
        run = bank.run(lineage, actor="agent")
        for _ in range(tries):
            with suppress(fednode.Refused):
                return wire(run)
        return None

    run = bank.run(lineage, actor="agent")
    refusals = [refusal(wire, run) for _ in range(2)]
    for place in approved[:1] if is_late else approved:
        bank.approve(refusals[place], actor="ada")
    assert (wire(run) if tries == 3 else program(tries)) == 1
    # It still waits only if the program got through before it met that refusal.
    for spare in list(bank.waiting(lineage)):
        assert (spare, tries) == (refusals[1], 2)
        bank.approve(spare, actor="ada")
    assert (program(tries), sent) == (1, [5000])


def test_a_retry_by_bare_proposals(bank, lineage):
    step = Proposal("tool", lineage, "wire", fields={"amount": 5000}, key="1", actor="agent")
    retry = replace(step, parents=[bank.approve(refusal(bank.commit, step), actor="ada")])
    refusal(bank.commit, replace(retry, key="2", fields={"amount": 5001}))
    refusal(bank.commit, replace(retry, key="3", actor="other"))
    assert bank.commit(replace(retry, key="4")) == bank.commit(replace(retry, key="4"))
    refusal(bank.commit, replace(retry, key="5"))
    assert bank.replay(lineage).differing == []


def test_a_late_retry_does_not_repeat_what_followed_the_refusal(bank, lineage, wire, sent):
    def program():
        run = bank.run(lineage, actor="agent")
        with suppress(fednode.Refused):
            wire(run)
        run.call("tool", "mail", lambda: sent.append("mail"))

    program()
    bank.approve(next(bank.waiting(lineage)), actor="ada")
    with pytest.raises(fednode.Diverged):
        program()
    assert sent == ["mail", 5000]
