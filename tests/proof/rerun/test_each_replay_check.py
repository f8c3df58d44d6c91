"""One case for each way in which a stored decision can fail its second evaluation."""

import pytest

from fednode.admission.missing_inputs import Needs, Unavailable
from fednode.admission.replay import DIFFERS, NOT_RECHECKED, SAME, CitedFacts, replay
from fednode.admission.state import BINDING, CLOSED, HOLDER, REVOCATION, SPENT, STATE
from fednode.graph.body import withholding
from fednode.graph.envelope import seal
from fednode.v1 import node_pb2 as pb
from tests.support.logs import RUN

POLICIES = "bank.example/_policy"
LIMIT = "[[rule]]\nname = 'limit'\nrequire = 'fields.amount <= 1000'\n"


class Shown:
    def __init__(self, owner, absent=(), withheld=()):
        self.folds = {}
        self._owner, self._withheld = owner, withheld
        self._absent = {node.ref for node in absent}

    def header(self, ref):
        return None if ref in self._absent else self._owner.headers.get(ref)

    def body(self, ref):
        body = self._owner.bodies[ref]
        return withholding(body, self._owner.algorithm, lambda name: name not in self._withheld)

    def in_run(self, node, seq):
        return None

    def precedes(self, earlier, later):
        return True


def again(owner, node, **hidden):
    return replay(node, Shown(owner, **hidden))


def citing(role, id, name=""):
    return lambda core: core.decision.cites.add(role=role, name=name, id=id)


def altered(owner, node, edit):
    core = pb.Core()
    core.CopyFrom(node.core)
    edit(core)
    parents = [owner.headers[ref] for ref in node.parents]
    return owner.append(seal(core, parents), owner.bodies[node.ref])


def miscast(bank, vendor):
    """Each is a role, its name, and a node that falls short of it in one respect."""
    bank.set_policy("")
    step, order = bank.step("plan"), vendor.delegate("bank.example")
    yield STATE, "", step
    yield STATE, "limit", bank.mutate("other", 1)
    yield REVOCATION, "", bank.record("revocation", "r", [step])
    yield BINDING, "", step
    yield BINDING, "", bank.record("binding", "late")
    yield CLOSED, "", step
    yield HOLDER, "", bank.outcome(step)
    yield HOLDER, "", bank.record("tool", "work", [order], under=order, lineage=RUN)
    yield SPENT, step.ref.id.hex(), bank.outcome(step)
    yield SPENT, step.ref.id.hex(), bank.step("unrelated")


def test_a_cited_node_must_be_what_it_is_cited_as(bank, vendor):
    for role, name, node in miscast(bank, vendor):
        found = again(bank, bank.step("wire", edit=citing(role, node.ref.id, name)))
        assert (found.result, "which that node is not" in found.why) == (DIFFERS, True), role


@pytest.mark.parametrize(("kind", "lineage"), [("tool", POLICIES), ("policy", RUN)])
def test_a_policy_is_one_only_in_its_own_lineage(bank, kind, lineage):
    node = bank.record(kind, "policy", lineage=lineage)
    wire = bank.step("wire", edit=lambda core: setattr(core.decision, "policy", node.ref.id))
    assert "which that node is not" in again(bank, wire).why


def test_an_absent_node_is_not_cited_in_an_unknown_role(bank):
    assert "which is no role" in again(bank, bank.step("wire", edit=citing("x", b"x" * 32))).why


def test_a_citation_that_admission_does_not_read(bank):
    bank.set_policy("")
    change = bank.mutate("limit", 1)
    wire = bank.step("wire", edit=citing(STATE, change.ref.id, "limit"))
    assert again(bank, wire)[:2] == (DIFFERS, "it does not cite exactly what admission reads")


def test_only_a_citation_of_state_names_a_governed_field(bank):
    wire = bank.step("wire", edit=citing(SPENT, b"x" * 32, "name"))
    facts = CitedFacts(wire, Shown(bank), {})
    assert list(facts.state_names()) == []
    with pytest.raises(Unavailable, match="bound run is absent"):
        facts.run_node(0)


def test_a_refusal_of_a_step_that_breaks_no_rule(bank):
    bank.set_policy(LIMIT)
    candidate = bank.step("wire", fields={"amount": 1})

    def refuse(core):
        core.kind = "refusal"
        core.ClearField("decision")
        core.refusal.candidate.CopyFrom(candidate.core)
        core.refusal.failures.add(rule="limit")

    found = again(bank, altered(bank, candidate, refuse))
    assert found[:2] == (DIFFERS, "it was refused by 'limit', and should have been admitted")


def test_a_refusal_under_an_absent_delegation_lacks_it_as_a_citation(bank, vendor):
    order = vendor.delegate("bank.example", scope=["look*"])
    work = bank.step("lookup", [order], under=order)
    refusal = bank.step("wire", [work], under=order)
    assert again(bank, refusal, absent=[work]).result == NOT_RECHECKED
    assert again(bank, refusal, absent=[order]).lacks[0].needs is Needs.CITATION


@pytest.mark.parametrize(("holds", "warnings"), [("false", []), ("true", ["watch"])])
def test_a_false_warning_is_found_though_another_rule_lacks_its_input(bank, holds, warnings):
    bank.set_policy(f"{LIMIT}[[rule]]\nname = 'watch'\nrequire = '{holds}'\nwarn = true")

    def misstate(core):
        core.decision.warnings[:] = warnings

    found = again(bank, bank.step("wire", fields={"amount": 1}, edit=misstate), withheld=["amount"])
    assert found[:2] == (DIFFERS, "it records other warnings than its policy gives")


def test_another_engine_excuses_no_built_in_rule(bank):
    bank.set_policy(f"{LIMIT}[[rule]]\nname = 'other'\nrequire = 'true'")

    def rename(core):
        core.decision.engines[:] = ["other/1"]

    plan = bank.step("plan", fields={"amount": 1})
    jump = bank.step("jump", [plan], zone="vault", fields={"amount": 1}, admit=True, edit=rename)
    found = again(bank, jump, withheld=["amount"])
    assert (found.result, found.other_engine) == (DIFFERS, False)


def test_an_engine_excuses_nothing_where_none_runs(bank):
    found = again(bank, bank.step("wire", edit=lambda core: core.decision.engines.append("x/1")))
    assert found[:2] == (DIFFERS, "it misstates the engines that ran")


@pytest.mark.parametrize("details", [{}, {"fields": {"amount": 1}, "zone": "vault"}])
def test_the_words_of_an_error_or_a_built_in_rule_may_change(bank, details):
    bank.set_policy(LIMIT)
    plan = bank.step("plan", fields={"amount": 1})

    def reword(core):
        (failure,) = core.refusal.failures
        failure.reason = "In other words."

    assert again(bank, bank.step("wire", [plan], edit=reword, **details)).result == SAME
