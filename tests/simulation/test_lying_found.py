"""Each lie that the lying owner once got past the verifier, and what closing it must not cost."""

import pytest

import fednode
from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.state import BINDING
from fednode.graph import kinds
from fednode.proof.editing import narrow
from fednode.structure.topology.topology import topology_digest
from tests.simulation import lying_rules as r
from tests.simulation.lying_oracle import POLICIES
from tests.simulation.lying_owner import Liar
from tests.simulation.lying_rules import BANK
from tests.simulation.lying_scenarios import OTHER_RUN, move, wire
from tests.support.logs import RUN, check, outcome, summary, to_bytes


@pytest.fixture
def bank():
    return Liar()


def verdict(bank, nodes=None, **shown):
    bank.anchor()
    return outcome(check(bank.world, bank.section(nodes, **shown)))


def narrowed(bank, path, nodes=None, *, keep, **shown):
    """The reports on an honest bundle, before and after."""
    bank.anchor()
    path.write_bytes(to_bytes(bank.section(nodes, **shown)))
    before = fednode.verify(path, trust=bank.world.federation)
    narrow(path, path, keep=keep)
    return before, fednode.verify(path, trust=bank.world.federation)


def bind(bank):
    fields = {"topology": r.TOPOLOGY}
    bank.marks[BINDING, ""] = bank.record(kinds.BINDING, topology_digest(r.TOPOLOGY), fields=fields)
    return bank.marks[BINDING, ""]


def test_a_child_in_another_run_does_not_excuse_a_citation(bank):
    policy = bank.rule_by(r.LIMIT)
    bank.mutate("limit", 10)
    step = wire(bank)
    nodes = [policy, step, bank.step("report", [step], lineage=OTHER_RUN)]
    assert verdict(bank, nodes) == ("insufficient", {"citation"})
    assert verdict(bank, nodes, withhold=["amount"]) == ("verified", set())


def test_a_child_in_another_run_does_not_excuse_a_predicate(bank):
    fields = {"amount": 1_000_000, PREDICATE_FIELD: r.OWN_PREDICATE}
    step = bank.step("wire", fields=fields, predicate="cel", admit=True)
    bank.step("report", [step], lineage=OTHER_RUN)
    assert verdict(bank, withhold=[PREDICATE_FIELD]) == ("insufficient", {"rule-text"})


def test_an_absent_foreign_parent_does_not_lift_a_binding(bank):
    bind(bank)
    bank.step("shred", [bank.vendor.step("quote", audience=[BANK])], admit=True)
    assert verdict(bank, lineages=[RUN]) == ("invalid", {"decision"})


def test_an_absent_foreign_parent_does_not_carry_a_join_past_a_gate(bank):
    bank.rule_by(r.TO_VAULT)
    parents = [bank.step("plan"), bank.step("browse", zone="web")]
    move(bank, [*parents, bank.vendor.step("quote", audience=[BANK])], "default", "vault")
    assert verdict(bank, lineages=[RUN]) == ("invalid", {"decision"})


def test_a_transition_lies_in_the_zone_that_it_enters_whatever_its_parents(bank):
    policy = bank.rule_by(r.TO_WEB)
    record = {"source": "default", "destination": "web"}
    details = {"kind": kinds.ZONE_TRANSITION, "zone_transition": record, "zone": "vault"}
    step = bank.step("move", [bank.step("plan")], admit=True, **details)
    assert verdict(bank, [policy, step]) == ("invalid", {"decision"})


def test_only_the_whole_partition_shows_a_policy_left_out_of_the_census(bank):
    lax, older = bank.rule_by(), bank.policy
    bank.rule_by(r.CAP)
    bank.policy = older
    step = wire(bank)
    bank.anchor(claim={POLICIES: summary([lax])})
    whole = check(bank.world, bank.section([lax, step], lineages=[BANK]))
    assert outcome(whole) == ("invalid", {"false-census"})
    # No verifier can tell this from an honest bundle. Whoever holds the hidden node can.
    assert check(bank.world, bank.section([lax, step], lineages=[RUN]), strict=True)


@pytest.mark.parametrize(
    ("erased", "expected"),
    [
        (["amount", PREDICATE_FIELD], ("verified", set())),
        ([PREDICATE_FIELD], ("insufficient", {"rule-text"})),
    ],
)
def test_an_erased_predicate_is_excused_only_with_all_the_fields(bank, erased, expected):
    fields = {"amount": 1, PREDICATE_FIELD: r.OWN_PREDICATE}
    bank.erase(bank.step("wire", fields=fields, predicate="cel"), *erased)
    assert verdict(bank, lineages=[RUN], withhold=erased) == expected


def test_an_erased_plan_is_excused_only_with_all_the_fields(bank, tmp_path):
    binding, closed = bind(bank), ["amount", "topology"]
    step = bank.step("plan", fields={"amount": 1})
    bank.erase(binding, "topology")
    assert verdict(bank, lineages=[RUN], withhold=closed) == ("insufficient", {"rule-text"})
    bank.erase(step, "amount")
    assert all(narrowed(bank, tmp_path / "file", withhold=closed, keep=str(step.ref)))


def test_an_opened_node_that_is_only_cited_comes_with_what_it_cites(bank, tmp_path):
    bank.rule_by(r.SIGNED, r.LIMIT)
    bank.mutate("limit", 1000, lineage=OTHER_RUN)
    refusal = wire(bank, amount=150, admit=False)
    limit = bank.mutate("limit", 2000, lineage=OTHER_RUN)
    retry = bank.retry(refusal, bank.approve(refusal))
    bank.mutate("limit", 3000, lineage=OTHER_RUN)
    again = bank.retry(refusal, bank.headers[retry.parents[0]])
    before, after = narrowed(bank, tmp_path / "file", lineages=[BANK], keep=str(again.ref))
    assert before and after
    assert {str(retry.ref), str(limit.ref)} <= {node.ref for node in after.nodes}


def test_narrowing_does_not_promote_a_node_that_came_without_its_past(bank, tmp_path):
    policy = bank.rule_by(r.LIMIT)
    bank.mutate("limit", 10)
    limit = bank.mutate("limit", 20)
    plan = bank.step("plan", [limit])
    nodes = [policy, limit, plan, wire(bank, [plan], amount=1)]
    assert all(narrowed(bank, tmp_path / "file", nodes, withhold=["value"], keep=str(plan.ref)))
