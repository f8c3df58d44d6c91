"""`[[label]]` and `tool_call`, for steps that no framework makes."""

import pytest

import fednode
from fednode.admission.policy import parse_policy
from fednode.errors import ApprovalOutdated, InvalidInput, KeyConflict
from fednode.graph.fields.values import FRAMEWORK_FIELD, encode_fields
from fednode.partition.commit import labels_from_policy
from fednode.peer.directory import init_directory
from fednode.v1 import api_pb2 as api
from tests.support.governed import refusal
from tests.support.peers import BANK

RUN = f"{BANK}/run"
WEB = "[[label]]\nname = 'web'\nwhen = 'node.name == \"browse\"'\n"
PAY = """
[[rule]]
name = "no-web"
when = 'node.name == "pay"'
require = '!("web" in labels) || approved'
"""
TOOLS = "[[rule]]\nname = 'tools'\nwhen = 'tool_call'\nrequire = 'node.name == \"pay\"'\n"


@pytest.fixture
def bank(tmp_path):
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as peer:
        yield peer


def verified(bank, tmp_path, target=RUN, **options):
    bank.disclose(target, out=tmp_path / "bundle", **options)
    return fednode.verify(tmp_path / "bundle", trust=tmp_path / "bank/federation.txt")


def raw(bank, name, **keys):
    return bank.send([api.Proposal(kind="tool", lineage=RUN, name=name, **keys)])[0]


def test_a_label_holds_for_its_own_step_and_the_rest_of_the_run(bank, tmp_path):
    chained = "[[label]]\nname = 'outside'\nwhen = '\"web\" in labels'\n"
    own = "[[rule]]\nname = 'own'\nwhen = '\"outside\" in labels'\nrequire = 'node.actor != \"x\"'"
    bank.set_policy(chained + WEB + PAY + own)
    run = bank.run(RUN)
    run.commit("tool", "pay")
    refusal(run.commit, "tool", "browse", actor="x", by="own")
    assert run.enqueue("tool", "browse").envelope.labels == [f"{BANK}:outside", f"{BANK}:web"]
    refusal(bank.run(RUN).commit, "tool", "pay", {"again": 1}, key="other", by="no-web")
    assert verified(bank, tmp_path, reveal_all=True)


def test_a_client_that_says_nothing_of_labels_gets_them(bank):
    bank.set_policy(WEB + PAY)
    first = raw(bank, "think").node
    raw(bank, "browse", key="browse")
    assert raw(bank, "pay", parents=[api.ProposedParent(name=first.ref)]).is_refusal
    assert not raw(bank, "pay", run_labels=False).is_refusal
    refused = raw(bank, "pay", key="pay").node
    bank.approve(refused, actor="cfo")

    bank.set_policy(PAY)
    assert raw(bank, "browse", key="browse").replayed
    assert raw(bank, "pay", key="pay").replayed
    retry = raw(bank, "pay", key="retry", retry_of=[refused.ref])
    assert retry.admitted().envelope.labels == [f"{BANK}:web"]
    assert raw(bank, "pay", key="retry", retry_of=[refused.ref]).replayed


@pytest.mark.parametrize(("first", "then"), [(WEB + PAY, PAY), (PAY, WEB + PAY)])
def test_a_run_resumes_with_the_labels_that_it_had(bank, first, then):
    def program():
        run = bank.run(RUN)
        return [run.commit("tool", name) for name in ("browse", "think")]

    bank.set_policy(first)
    steps = program()
    bank.set_policy(then)
    assert program() == steps


def test_an_approval_does_not_cover_a_label_that_a_new_policy_adds(bank, tmp_path):
    asks = "[[rule]]\nname = 'ask'\nwhen = 'node.name == \"browse\"'\nrequire = 'approved'\n"

    def program():
        return bank.run(RUN, actor="agent").commit("tool", "browse")

    bank.set_policy(asks)
    refusal(program, by="ask")
    (first,) = bank.waiting()
    bank.approve(first, actor="cfo")
    bank.set_policy(asks + WEB)
    with pytest.raises(ApprovalOutdated):
        raw(bank, "browse", actor="agent", retry_of=[first.ref])
    refusal(program, by="ask")
    (second,) = bank.waiting()
    bank.approve(second, actor="cfo")
    bank.set_policy(asks)
    assert program().envelope.labels == [f"{BANK}:web"]
    assert program() == program()
    assert verified(bank, tmp_path, reveal_all=True)


@pytest.mark.parametrize("when", ["parents.exists(p, p.actor != node.actor)", "envelope.depth > 0"])
def test_a_retrys_approvals_earn_it_no_label(bank, tmp_path, when):
    def program():
        return bank.run(RUN, actor="agent").commit("tool", "pay")

    asks = "[[rule]]\nname = 'ask'\nrequire = 'approved'\n"
    bank.set_policy(f"{asks}[[label]]\nname = 'handed'\nwhen = '{when}'")
    approval = bank.approve(refusal(program, by="ask"), actor="cfo")
    step = program()
    assert step.envelope.labels == []
    other = raw(bank, "other", parents=[api.ProposedParent(name=approval.ref)]).node
    assert other.envelope.labels == [f"{BANK}:handed"]
    assert step.ref in verified(bank, tmp_path, reveal_all=True).rechecked_refs


def test_a_label_that_reads_state_is_re_run(bank, tmp_path):
    bank.set_policy("rule = []")
    bank.run(RUN).mutate("alert", True)
    bank.set_policy("[[label]]\nname = 'alert'\nwhen = 'state.alert'\n")
    assert bank.run(RUN).commit("tool", "pay").envelope.labels == [f"{BANK}:alert"]
    assert verified(bank, tmp_path, reveal_all=True)


def test_a_label_that_cannot_be_decided_refuses_the_step(bank):
    bank.set_policy("[[label]]\nname = 'big'\nwhen = 'fields.amount > 5'\n")
    refusal(bank.run(RUN).commit, "tool", "pay", by="builtin:label")


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("reveal_all", [False, True])
def test_a_missing_label_is_invalid(bank, tmp_path, monkeypatch, alone, reveal_all):
    bank.set_policy(WEB + "[[rule]]\nname = 'r'\nrequire = 'fields.n > 0'")
    run = bank.run(RUN)
    run.commit("tool", "think", {"n": 1})
    with monkeypatch.context() as lying:
        lying.setattr(labels_from_policy, "add", lambda *_, **__: None)
        lying.setattr("fednode.admission.decide.label_failures", lambda *_: ())
        step = run.commit("tool", "browse", {"n": 1})
    target = {"after": step.time} if alone else {}
    report = verified(bank, tmp_path, reveal_all=reveal_all, **target)
    assert report.verdict == "invalid"
    assert "builtin:label" in str(report)


@pytest.mark.parametrize("name", ["totals", "approver", "tool_call"])
@pytest.mark.parametrize(
    "require", ["fields.all.all(X, X.n > 1)", "cel.bind(X, fields.all[0], X.n > 1)"]
)
def test_a_loop_may_have_the_name_of_a_newer_variable(bank, name, require):
    require = require.replace("X", name)
    source = f"[[rule]]\nname = 'r'\nrequire = '{require}'"
    assert parse_policy(source).rules[0].require.reads.variables == {"fields"}
    bank.set_policy(source)
    bank.run(RUN).commit("tool", "pay", {"all": [{"n": 2}]}, predicate=require)
    refusal(bank.run(RUN).commit, "tool", "work", {"all": [{"n": 1}]}, by="r")


def test_only_the_flag_marks_a_step_as_a_frameworks(bank):
    bank.set_policy(TOOLS)
    assert raw(bank, "node").is_refusal
    assert raw(bank, "node", framework=True, key="k").admitted().fields == {}
    with pytest.raises(KeyConflict):
        raw(bank, "node", key="k")
    with pytest.raises(InvalidInput, match="reserved"):
        raw(bank, "node", fields=encode_fields({FRAMEWORK_FIELD: b""}))
    with pytest.raises(InvalidInput, match="only a tool"):
        bank.send([api.Proposal(kind="prompt", lineage=RUN, name="ask", framework=True)])
    bank.run(RUN).commit("prompt", "ask")


def test_a_step_from_before_the_mark_is_resent_with_it(bank):
    step = raw(bank, "node", key="k").node
    assert raw(bank, "node", key="k", framework=True).node == step


def test_the_mark_is_neither_listed_nor_erased(bank, tmp_path):
    bank.set_policy(TOOLS)
    step = raw(bank, "node", framework=True, fields=encode_fields({"note": "framework"})).node
    sent = bank.disclose(RUN, out=tmp_path / "withheld", reveal_all=True, withhold=["note"])
    assert (sent.opened, sent.withheld, sent.in_headers) == ([], ["note"], [])
    assert verified(bank, tmp_path)
    erasure = bank.erase(step.ref, all_fields=True)
    assert ([one.field for one in erasure.erased], erasure.remaining) == (["note"], [])
    assert verified(bank, tmp_path, reveal_all=True)
