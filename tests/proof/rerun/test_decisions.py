"""An owner with the real keys records decisions that admission would not have made."""

import pytest

from fednode.admission.policy import EMPTY_POLICY
from fednode.admission.state import CLOSED, HOLDER, REVOCATION, SPENT, STATE
from fednode.graph.envelope import seal
from fednode.v1 import node_pb2 as pb
from tests.support.logs import COMMITTED_AT, RUN, check, codes

POLICIES = "bank.example/_policy"


def rule(require, name="limit", more=""):
    return (
        f"[[rule]]\nname = '{name}'\nwhen = 'node.name == \"wire\"'\nrequire = '{require}'\n{more}"
    )


LIMIT = rule("fields.amount <= 1000 || approved")
LARGE = {"amount": 5000, "account": "DE02"}


def audit(owner, nodes=None, *more, **options):
    owner.anchor()
    return check(owner.world, owner.section(nodes, **options), *more)


def caught(report, code="decision", saying=""):
    assert (report.verdict, codes(report.findings)) == ("invalid", {code}), report.findings
    assert saying in report.findings[0].message


def skipped(report, saying):
    assert (report.verdict, report.rechecked) == ("verified", 0), report.findings
    assert any(item.code == "decision" and saying in item.message for item in report.not_checked)


def owed(report, code, saying=""):
    assert (report.verdict, report.rechecked) == ("insufficient", 0), report.findings
    assert any(item.code == code and saying in item.message for item in report.findings)


def test_honest_decisions_come_out_the_same(bank):
    policy = bank.set_policy(LIMIT + rule("fields.amount < state.usual", "usual", "warn = true"))
    bank.mutate("usual", 10)
    refusal = bank.step("wire", fields=LARGE)
    approval = bank.approve(refusal)
    assert [bank.retry(refusal, approval).core.kind for _ in range(2)] == ["tool", "refusal"]
    bank.close()
    bank.revoke(policy)
    bank.step("late")
    bank.anchor()
    report = check(bank.world, bank.section(lineages=["bank.example"]))
    assert (report.verdict, report.rechecked, report.not_checked) == ("verified", 6, [])
    doubts = codes(check(bank.world, bank.section()).not_checked)
    assert doubts - {"selection"} == {
        "state-currency",
        "approval-currency",
        "run-currency",
    }


def test_a_step_admitted_against_the_policy(bank):
    bank.set_policy(LIMIT)
    wire = bank.step("wire", fields=LARGE, admit=True)
    caught(audit(bank), saying="refused by 'limit'")
    caught(audit(bank, withhold=["account"]))
    skipped(audit(bank, withhold=["amount"]), "'amount' is not open")
    caught(audit(bank, withhold=["source"]))
    owed(audit(bank, withhold=["source", "fednode:table/0"]), "rule-text", "a rule that applies")
    owed(audit(bank, withhold=["fednode:selectors"]), "rule-text", "text of its policy")
    owed(audit(bank, [wire]), "rule-text", "policy is absent")


def test_withholding_one_input_does_not_hide_another_breach(bank):
    bank.set_policy(rule('fields.account != ""', "known") + LIMIT)
    bank.step("wire", fields=LARGE, admit=True)
    caught(audit(bank, withhold=["account"]), saying="'limit'")


def test_a_built_in_rule_is_checked_without_the_policy(bank):
    bank.set_policy(LIMIT)
    plan = bank.step("plan")
    jump = bank.step("jump", [plan], zone="payments", admit=True)
    caught(audit(bank, [plan, jump], withhold=True), saying="builtin:zone")


def test_a_predicate_that_nobody_can_run_hides_nothing(bank):
    bank.set_policy(LIMIT)
    bank.step("wire", fields={"amount": 1}, predicate="wasm", admit=True)
    owed(audit(bank), "engine", "cannot be run here")
    bank.step("wire", fields=LARGE, predicate="wasm", admit=True)
    caught(audit(bank), saying="'limit'")


@pytest.mark.parametrize(
    ("edit", "saying"),
    [
        (lambda core: setattr(core.refusal.failures[0], "rule", "other"), "should have been"),
        (lambda core: setattr(core.refusal.failures[0], "reason", "Fraud."), "other reasons"),
        (lambda core: setattr(core.refusal, "approvable", False), "an approval would"),
        (lambda core: core.refusal.candidate.decision.warnings.append("x"), "warnings"),
        (lambda core: core.refusal.candidate.decision.ClearField("engines"), "engines"),
        (lambda core: setattr(core.refusal.candidate.decision, "siblings", 1), "cite exactly"),
        (lambda core: setattr(core, "name", "harmless"), "own candidate"),
        (lambda core: setattr(core, "zone", "payments"), "own candidate"),
    ],
)
def test_a_false_refusal(bank, edit, saying):
    bank.set_policy(LIMIT)
    bank.step("wire", fields=LARGE, edit=edit)
    caught(audit(bank), saying=saying)


def test_a_refusal_must_match_its_candidate_behind_a_cut_edge(bank):
    plan = bank.step("plan", zone="desk")
    honest = bank.step("jump", [plan], zone="payments")
    skipped(audit(bank, [honest]), "parent is absent")
    false = bank.step("jump", [plan], zone="payments", edit=lambda core: core.labels.append("x"))
    caught(audit(bank, [false]), saying="own candidate")


def test_a_refusal_for_an_input_that_was_absent_then(bank):
    policy = bank.set_policy(rule("fields.amount < state.usual"))
    bank.mutate("usual", 10, lineage="bank.example/settings")
    bank.revoke(policy)

    def cut_short(core):
        core.refusal.candidate.decision.ClearField("cites")
        del core.refusal.failures[:]
        core.refusal.failures.add(rule="builtin:input", cause="absent")

    bank.step("wire", fields=LARGE, edit=cut_short)
    report = audit(bank)
    assert (report.verdict, report.rechecked) == ("verified", 1)


def by_engine(engine):
    def edit(core):
        core.decision.engines[:] = [engine or core.decision.engines[0].split("/")[0] + "/0.0.0"]

    return edit


def test_another_engine_version(bank):
    policy = bank.set_policy(LIMIT)
    foreign = bank.step("wire", fields={"amount": 1}, edit=by_engine("other/1"))
    owed(audit(bank, [policy, foreign]), "engine", "not installed")
    bank.step("wire", fields={"amount": 1}, edit=by_engine(None))
    assert audit(bank).rechecked == 1
    bank.step("wire", fields=LARGE, admit=True, edit=by_engine(None))
    report = audit(bank)
    assert (report.verdict, codes(report.findings)) == (
        "insufficient",
        {"engine", "engine-version"},
    )
    bank.step("wire", fields=LARGE, zone="", admit=True, edit=by_engine(None))
    assert audit(bank).verdict == "invalid"


def test_a_policy_that_cannot_be_compiled_or_has_no_source(bank):
    def under(fields):
        policy = bank.record("policy", "policy", lineage=POLICIES, fields=fields)
        bank.policy = policy.ref.id, EMPTY_POLICY
        return audit(bank, [policy, bank.step("wire")])

    owed(under({"source": "[[from_the_future]]"}), "engine", "cannot be compiled")
    caught(under({"source": 7}), saying="no source")


@pytest.mark.parametrize("role", ["policy", STATE, CLOSED, HOLDER, REVOCATION, SPENT, "unknown"])
def test_a_citation_of_the_wrong_node(bank, role):
    other = bank.step("other", lineage="bank.example/other")

    def miscite(core):
        if role == "policy":
            core.decision.policy = other.ref.id
        else:
            core.decision.cites.add(role=role, name="x", id=other.ref.id)

    bank.step("wire", edit=miscite)
    report = audit(bank)
    assert report.verdict == "invalid"
    assert "which that node is not" in report.findings[0].message


def test_a_policy_written_after_the_step(bank):
    core, body = bank.draft("policy", "policy", lineage=POLICIES, fields={"source": ""})
    policy = seal(core, [])
    bank.policy = policy.ref.id, EMPTY_POLICY
    bank.step("wire")
    bank.append(policy, body)
    assert "later in the log" in audit(bank).findings[0].message


@pytest.mark.parametrize("earlier", [None, ""])
def test_a_stale_policy(bank, earlier):
    if earlier is not None:
        bank.set_policy(earlier)
    lenient = bank.policy
    bank.set_policy(LIMIT)
    bank.policy = lenient
    wire = bank.step("wire", fields=LARGE)
    caught(audit(bank), "stale-policy")
    assert "policy-currency" in codes(audit(bank, [wire]).findings)


def test_a_policy_that_is_not_among_all_the_policies(bank):
    bank.set_policy(LIMIT)
    bank.policy = bytes(32), EMPTY_POLICY
    bank.step("wire", fields=LARGE)
    owed(audit(bank, currency=False), "policy-currency")
    caught(audit(bank, lineages=[POLICIES]), "stale-policy")


def test_a_revoked_policy(bank):
    bank.revoke(bank.set_policy(""))
    overruled = bank.step("wire", admit=True)
    caught(audit(bank, [overruled]), saying="builtin:policy")
    bank.marks.clear()
    caught(audit(bank, [*bank.log[:2], bank.step("wire")]), "stale-policy")


@pytest.mark.parametrize("require", ["!has(state.frozen) || !state.frozen", "size(state) < 9"])
@pytest.mark.parametrize("keep", [True, False])
def test_stale_state(bank, require, keep):
    bank.set_policy(rule(require))
    first = bank.mutate("frozen", False)
    bank.mutate("frozen", True)
    bank.marks = {(STATE, "frozen"): first} if keep else {}
    assert bank.step("wire").core.kind == "tool"
    caught(audit(bank), "stale-state")


def test_a_mutation_over_a_stale_value_with_everything_withheld(bank):
    bank.set_policy("")
    bank.mutate("limit", 1)
    bank.marks.clear()
    bank.mutate("limit", 2)
    caught(audit(bank, withhold=True), "stale-state")


def test_an_approval_spent_twice(bank):
    bank.set_policy(LIMIT)
    refusal = bank.step("wire", fields=LARGE)
    approval = bank.approve(refusal)
    for _ in range(2):
        bank.retry(refusal, approval)
        bank.marks.clear()
    caught(audit(bank, withhold=True), "approval-spent")


def test_a_step_after_a_close(bank):
    closing = bank.close()
    overruled = bank.step("wire", admit=True)
    caught(audit(bank, [overruled]), saying="builtin:closed")
    del bank.marks[CLOSED, RUN]
    caught(audit(bank, [closing, bank.step("wire")]), "closed")


def test_a_second_actor_under_one_delegation(bank, vendor):
    order = bank.delegate("vendor.example")
    vendor.step("lookup", [order], under=order, actor="first")
    vendor.marks.clear()
    vendor.step("lookup", [order], under=order, actor="second")
    caught(audit(vendor), "holder")


def test_an_undercounted_fan_out(bank):
    plan = bank.step("plan")
    result = bank.outcome(plan)
    bank.delegate("vendor.example", [plan])
    bank.siblings = 1
    bank.delegate("vendor.example", [result])
    assert audit(bank).verdict == "verified"
    bank.delegate("vendor.example", [result])
    caught(audit(bank), "siblings")


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("details", "broken"),
    [
        ({"name": "wire"}, "scope"),
        ({"actor": "stranger"}, "delegate"),
        ({"time": COMMITTED_AT + 2}, "expiry"),
        ({"lineage": "vendor.example/elsewhere"}, "authority"),
        ({"under": None}, "authority"),
    ],
)
def test_work_beyond_its_delegation(bank, vendor, details, broken, cut):
    terms = {"scope": ["lookup"], "actor": "agent", "expires": COMMITTED_AT + 1}
    order = bank.delegate("vendor.example", **terms)
    first = vendor.step("lookup", [order], under=order)
    work = vendor.step(parents=[first], admit=True, **{"name": "lookup", "under": order} | details)
    report = audit(vendor, [work] if cut else None, bank.section(bare=True))
    assert report.verdict == "invalid"
    assert f"builtin:{broken}" in report.findings[0].message


def test_work_under_what_is_no_delegation(bank, vendor):
    note = bank.step("note", audience=["vendor.example"])
    vendor.record("tool", "lookup", [note], under=note, decision=pb.Decision())
    caught(audit(vendor, None, bank.section(bare=True)), saying="builtin:authority")
