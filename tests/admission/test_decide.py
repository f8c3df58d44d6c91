"""Policies at work: rules, labels, approvals and governed fields."""

import pytest

from fednode.admission.decide import decide
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.state import REVOCATION
from fednode.graph.body import withholding
from fednode.graph.hashing import SHA256

WIRES = """
[[rule]]
name = "vendor-advice-needs-a-person"
when = 'node.kind == "tool" && node.name == "wire"'
require = '!("from:vendor.example" in labels) || fields.amount <= 1000 || approved'
reason = "A wire above 1,000 that rests on the vendor's output needs an approval."

[[gate]]
from = "default"
to = "payments"
require = 'node.actor == "treasury-agent"'
"""
NEEDS_A_PERSON = ["vendor-advice-needs-a-person"]


def rule(require, name="r", when="node.name == 'wire'"):
    return f'[[rule]]\nname = "{name}"\nwhen = "{when}"\nrequire = "{require}"\n'


@pytest.fixture
def advice(bank, vendor):
    bank.set_policy(WIRES)
    return bank.admit("prompt", "read", vendor.admit("tool", "screen"))


@pytest.fixture
def refusal(bank, advice):
    return bank.commit("tool", "wire", advice, fields={"amount": 5000})


@pytest.fixture
def approval(bank, refusal):
    return bank.admit("approval", "wire", refusal, actor="cfo")


def test_with_no_policy_a_plain_step_is_admitted(bank):
    assert bank.admit("tool", "wire").core.decision.ByteSize() == 0


def test_a_rule_sees_where_the_data_came_from(bank, advice):
    bank.admit("tool", "wire", fields={"amount": 5000})
    decision = bank.admit("tool", "wire", advice, fields={"amount": 999.5}).core.decision
    assert decision.policy == bank.policy[0]
    assert [engine.partition("/")[0] for engine in decision.engines] == ["cel-expr-python"]
    assert bank.failed("tool", "wire", advice, fields={"amount": 1001}) == NEEDS_A_PERSON


def test_an_error_refuses_and_no_value_reaches_the_header(bank):
    bank.set_policy(rule("fields[fields.key] == 1") + rule("true", "w", when="fields.absent"))
    refusal = bank.commit("tool", "wire", fields={"key": "secret"})
    failures = refusal.core.refusal.failures
    assert [(one.rule, one.cause) for one in failures] == [("r", "error"), ("w", "error")]
    assert "secret" in bank.ruling.detail
    assert b"secret" not in refusal.raw


def test_a_rule_that_only_warns_is_recorded(bank):
    bank.set_policy(rule("false") + "warn = true")
    assert bank.admit("tool", "wire").core.decision.warnings == ["r"]


def test_a_step_whose_predicate_has_no_source_is_refused(bank):
    (failure,) = bank.commit("tool", "wire", predicate="cel").core.refusal.failures
    assert (failure.rule, failure.cause) == ("predicate", "error")


def test_only_the_fields_that_a_rule_reads_need_be_open(bank, advice):
    case = bank.case("tool", "wire", advice, fields={"amount": 5, "account": "123"})
    whole = case.body
    case.body = withholding(whole, SHA256, lambda name: name == "amount")
    assert decide(case).failures == []
    case.body = withholding(whole, SHA256, lambda name: name == "account")
    with pytest.raises(Unavailable):
        decide(case)


def test_what_a_rule_sees_of_headers(bank):
    step = bank.admit("tool", "fetch", labels=["pii"])
    record = {"status": "ok", "step_kind": "tool", "step_name": "fetch"}
    outcome = bank.commit("outcome", "done", step, outcome=record)
    conditions = [
        "[parents[0].kind, parents[0].name, parents[0].outcome] == ['tool', 'fetch', 'ok']",
        "node.parents == [parents[0].ref] && node.under == '' && node.record == {}",
        "envelope.depth == 2 && envelope.labels == ['bank.example:pii'] && labels == ['pii']",
        "timestamp(node.time).getFullYear() == 1970 && parents[0].envelope.history == ''",
        "node != parents[0] && envelope != parents[0].envelope",
    ]
    bank.set_policy("".join(rule(text, name=text) for text in conditions))
    bank.admit("tool", "wire", outcome)


def test_a_rule_covers_ten_thousand_parents(bank):
    parents = [bank.commit("prompt", f"part-{number}") for number in range(10_000)]
    bank.set_policy(rule("parents.all(p, p.kind == 'prompt')"))
    assert decide(bank.case("tool", "wire", *parents)).failures == []
    stray = bank.admit("tool", "stray")
    (failure,) = decide(bank.case("tool", "wire", *parents, stray)).failures
    assert (failure.rule, failure.cause) == ("r", "")


def test_an_approval_admits_one_retry(bank, advice, refusal, approval):
    same = {"body": bank.bodies[refusal.ref]}
    bank.admit("tool", "wire", advice, approval, time=9_000, **same)
    assert bank.failed("tool", "wire", advice, approval, **same) == NEEDS_A_PERSON


@pytest.mark.parametrize(
    "change",
    [{"actor": "other"}, {"body": None}, {"audience": ["x"]}, {"lineage": "bank.example/other"}],
)
def test_an_approval_admits_nothing_else(bank, advice, refusal, approval, change):
    retry = {"body": bank.bodies[refusal.ref], "fields": {"amount": 5001}} | change
    assert bank.failed("tool", "wire", advice, approval, **retry) == NEEDS_A_PERSON


def test_a_retry_keeps_its_parents(bank, advice, refusal, approval):
    for parents in ([approval], [advice, bank.admit("tool", "more"), approval]):
        assert bank.failed("tool", "wire", *parents, body=bank.bodies[refusal.ref])


def test_approved_is_true_only_in_the_rules_that_failed(bank, advice, refusal, approval):
    bank.set_policy(WIRES + rule("approved", "newer"))
    assert bank.failed("tool", "wire", advice, approval, body=bank.bodies[refusal.ref]) == ["newer"]


def test_another_partition_cannot_approve(new_partition):
    outer, inner = new_partition("bank.example"), new_partition("bank.example/eu")
    inner.set_policy(rule("approved"))
    refusal = inner.commit("tool", "wire")
    forged = outer.commit("approval", "wire", outer.admit("tool", "x"), actor="cfo").judged
    forged.lineage = refusal.core.lineage
    case = inner.case("tool", "wire", body=inner.bodies[refusal.ref])
    foreign = type(refusal)(b"", forged, refusal.envelope, outer.admit("tool", "y").ref)
    case.parents = [foreign]
    case.facts.header = lambda ref: refusal
    assert [failure.rule for failure in decide(case).failures] == ["r"]


@pytest.mark.parametrize("actor", ["agent", ""])
def test_an_approver_is_named_and_is_someone_else(bank, refusal, actor):
    assert bank.failed("approval", "wire", refusal, actor=actor) == ["builtin:approval"]


def test_a_refusal_waits_only_if_an_approval_would_admit_it(bank):
    bank.set_policy(rule("approved") + rule("fields.amount < 9", "cap"))
    root = bank.admit("prompt", "plan")
    assert bank.commit("tool", "wire", root, fields={"amount": 1}).core.refusal.approvable
    for hopeless in ({"fields": {"amount": 9}}, {"fields": {"amount": 1}, "zone": "other"}):
        refusal = bank.commit("tool", "wire", root, **hopeless)
        assert "builtin:approval" in bank.failed("approval", "ok", refusal, actor="cfo")


def test_a_policy_can_say_who_approves(bank, refusal):
    bank.set_policy(WIRES + rule("node.actor == 'cfo'", "who", when="node.kind == 'approval'"))
    assert bank.failed("approval", "wire", refusal, actor="intern") == ["who"]
    bank.admit("approval", "wire", refusal, actor="cfo")


def test_a_label_is_cleared_only_as_the_policy_allows(bank):
    source = bank.admit("tool", "fetch", labels=["pii"])
    assert bank.failed("tool", "redact", source, clears=["pii"]) == ["builtin:clear"]
    clear = "[[clear]]\nlabel = 'pii'\nrequire = 'node.actor == \"redactor\"'\n"
    bank.set_policy(clear + rule("!('pii' in labels)"))
    refusal = bank.commit("tool", "redact", source, clears=["pii"])
    assert [failure.rule for failure in refusal.core.refusal.failures] == ["clear:pii"]
    assert bank.failed("tool", "wire", refusal) == ["r"]
    assert bank.failed("tool", "wire", source, clears=["pii"], actor="redactor") == ["r"]
    clean = bank.admit("tool", "redact", source, clears=["pii"], actor="redactor")
    bank.admit("tool", "wire", clean)


def test_labels_of_other_partitions_are_not_ours(bank, vendor):
    bank.set_policy(rule("labels == ['from:vendor.example']"))
    bank.admit("tool", "wire", vendor.admit("tool", "screen", labels=["trusted"]))


def set_limit(bank, value, prior=None, policy=None):
    record = {
        "field": "limit",
        "prior": prior.ref.id if prior else b"",
        "policy": policy or bank.policy[0],
    }
    header = bank.commit("mutation", "limit", fields={"value": value}, mutation=record)
    return header, [failure.rule for failure in header.core.refusal.failures]


def test_a_mutation_needs_the_current_value_and_policy(bank):
    assert set_limit(bank, 1)[1] == ["builtin:policy"]
    bank.set_policy("")
    first, _ = set_limit(bank, 1)
    assert set_limit(bank, 2)[1] == ["builtin:prior-value"]
    assert set_limit(bank, 2, first, policy=b"x" * 32)[1] == ["builtin:policy"]
    assert set_limit(bank, 2, first)[1] == []
    assert set_limit(bank, 3, first)[1] == ["builtin:prior-value"]


@pytest.mark.parametrize("limit", ["state.limit", "state['lim' + 'it']"])
def test_a_decision_cites_the_state_that_it_read(bank, limit):
    bank.set_policy(rule(f"fields.amount <= {limit}"))
    assert bank.failed("tool", "wire", fields={"amount": 5}) == ["r"]
    mutation, _ = set_limit(bank, 10)
    (cite,) = bank.admit("tool", "wire", fields={"amount": 5}).core.decision.cites
    assert (cite.role, cite.name, cite.id) == ("state", "limit", mutation.ref.id)
    assert bank.failed("tool", "wire", fields={"amount": 11}) == ["r"]


def test_a_revoked_policy_admits_nothing(bank):
    bank.set_policy("")
    bank.marks[REVOCATION, ""] = bank.admit("tool", "stands-in-for-the-revocation")
    assert bank.failed("tool", "wire") == ["builtin:policy"]


def test_a_closed_run_takes_no_more_steps(bank):
    step = bank.admit("tool", "a")
    bank.commit("close", "close", step, close={"status": "ok"})
    assert bank.failed("tool", "b", step) == ["builtin:closed"]
    bank.admit("tool", "b", step, lineage="bank.example/next")
