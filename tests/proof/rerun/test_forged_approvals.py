"""An owner with the real keys admits retries that their approvals do not allow."""

import pytest

from fednode.admission.policy import parse_policy
from fednode.graph.times import SECOND
from tests.support.logs import COMMITTED_AT, check, codes

HOUR = 3600 * SECOND
RULE = "[[rule]]\nname = 'large'\nwhen = 'node.name == \"wire\"'\nrequire = 'approved'\n"
TERMS = "approvals = 2\napprover = '\"risk\" in approver.roles'\napproval_expires = '1h'\n"
RISK = ["risk"]


@pytest.fixture
def refusal(bank):
    bank.set_policy(RULE + TERMS)
    return bank.step("wire", fields={"amount": 5000})


def approvals(bank, refusal, *actors, roles=RISK, **details):
    return [bank.approve(refusal, actor, roles, **details) for actor in actors]


def verify(bank, nodes=None, **options):
    bank.anchor()
    return check(bank.world, bank.section(nodes, **options))


def convicted(bank, node, code):
    """Whether the fields are shown or not."""
    for withhold in ((), ["amount"]):
        report = verify(bank, withhold=withhold)
        assert report.verdict == "invalid"
        assert (code, str(node.ref)) in {(one.code, str(one.ref)) for one in report.findings}


def test_an_honest_quorum_is_run_again(bank, refusal):
    assert bank.approve(refusal, "eve").core.kind == "refusal"
    given = approvals(bank, refusal, "ada", "bob")
    assert bank.retry(refusal, given[0]).core.kind == "refusal"
    assert bank.retry(refusal, *given).core.kind == "tool"
    assert bank.retry(refusal, *given).core.kind == "refusal"
    report = verify(bank)
    assert (report.verdict, report.rechecked) == ("verified", 7), report.findings


@pytest.mark.parametrize("actors", [["ada"], ["ada", "ada"], ["ada", "agent"], ["ada", ""]])
def test_too_few_approvers(bank, refusal, actors):
    given = approvals(bank, refusal, *actors, admit=True)
    convicted(bank, bank.retry(refusal, *given, admit=True), "decision")


def test_a_wrong_approver(bank, refusal):
    given = [*approvals(bank, refusal, "ada"), bank.approve(refusal, "eve", ["it"], admit=True)]
    step = bank.retry(refusal, *given, admit=True)
    convicted(bank, given[1], "decision")
    convicted(bank, step, "decision")


@pytest.mark.parametrize("later", [HOUR, -HOUR], ids=["old", "postdated"])
def test_an_expired_approval(bank, refusal, later):
    given = approvals(bank, refusal, "ada", "bob")
    convicted(bank, bank.retry(refusal, *given, time=COMMITTED_AT + later, admit=True), "decision")


def test_a_retry_that_is_dated_back(bank, refusal):
    given = approvals(bank, refusal, "ada", "bob")
    bank.step("read", time=COMMITTED_AT + HOUR)
    convicted(bank, bank.retry(refusal, *given), "approval-expired")


def test_a_clock_that_was_ahead_before_the_approvals_proves_nothing(bank, refusal):
    bank.step("read", time=COMMITTED_AT + 2 * HOUR)
    given = approvals(bank, refusal, "ada", "bob")
    bank.step("read", time=COMMITTED_AT + HOUR - 1)
    assert bank.retry(refusal, *given).core.kind == "tool"
    assert verify(bank).verdict == "verified"


def test_two_retries_with_approvals_of_their_own(bank, refusal):
    given = approvals(bank, refusal, "ada", "bob", "cy", "di")
    bank.retry(refusal, *given[:2])
    convicted(bank, bank.retry(refusal, *given[2:]), "approval-spent")


def test_a_citation_of_something_else_excuses_no_second_retry(bank):
    bank.set_policy(RULE.replace("'approved'", "'fields.amount < 9 || approved'") + TERMS)
    start = bank.step("read")
    refusal = bank.step("wire", [start], fields={"amount": 5000})
    given = approvals(bank, refusal, "ada", "bob")
    first = bank.retry(refusal, *given)
    bank.marks.clear()

    def cite(core):
        core.decision.cites.add(role="spent", name=start.ref.id.hex(), id=first.ref.id)

    convicted(bank, bank.retry(refusal, *given, edit=cite), "approval-spent")


def test_a_retry_after_a_denial(bank, refusal):
    given = approvals(bank, refusal, "ada", "bob")
    bank.deny(refusal)
    assert bank.retry(refusal, *given).core.kind == "refusal"
    assert verify(bank).verdict == "verified"
    convicted(bank, bank.retry(refusal, *given, admit=True), "decision")


def test_a_retry_that_ignores_a_denial(bank, refusal):
    given = approvals(bank, refusal, "ada", "bob")
    denial = bank.deny(refusal)
    bank.marks.clear()
    convicted(bank, bank.retry(refusal, *given), "denied")
    hidden = verify(bank, [one for one in bank.log if one not in (denial, bank.log[-1])])
    assert "approval-currency" in codes(hidden.not_checked)


@pytest.mark.parametrize("answer", ["approve", "deny"])
@pytest.mark.parametrize(("end", "code"), [("deny", "denied"), ("retry", "recorded-twice")])
def test_an_answer_after_the_end(bank, refusal, answer, end, code):
    given = approvals(bank, refusal, "ada", "bob")
    bank.deny(refusal) if end == "deny" else bank.retry(refusal, *given)
    late = bank.deny(refusal, "cy") if answer == "deny" else bank.approve(refusal, "cy", RISK)
    convicted(bank, late, code)


def test_an_approval_that_is_left_out_is_owed(bank, refusal):
    given = approvals(bank, refusal, "ada", "bob")
    bank.retry(refusal, *given)
    report = verify(bank, [one for one in bank.log if one is not given[1]])
    assert (report.verdict, codes(report.findings)) == ("insufficient", {"citation"})


def test_terms_that_are_withheld_are_owed(bank, refusal):
    bank.retry(refusal, *approvals(bank, refusal, "ada", "bob"))
    report = verify(bank, withhold=["source", "fednode:table/0"])
    assert (report.verdict, report.rechecked) == ("insufficient", 0)


def test_the_terms_are_those_of_the_policy_at_the_retry(bank):
    bank.set_policy(RULE)
    refusal = bank.step("wire", fields={"amount": 5000})
    approval = bank.approve(refusal)
    stricter = bank.set_policy(RULE + TERMS)
    bank.policy = stricter.ref.id, parse_policy(RULE)
    convicted(bank, bank.retry(refusal, approval), "decision")
