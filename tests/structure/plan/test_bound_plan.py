"""Each rule of a plan, met through bare proposals."""

import pytest

import fednode
from fednode import Parent, PlanStatus, Proposal
from fednode.structure.contract import parse_contract
from tests.support.governed_plans import PAYING, effect, loop, node, plan_of, verifier
from tests.support.sites import rejected

pytestmark = pytest.mark.parametrize("site", ["served"], indirect=True)


class Bound:
    def __init__(self, peer, lineage, plan, options):
        self.peer, self.lineage = peer, lineage
        fields = {"plan": plan, "options": options}
        self.commit("binding", parse_contract(plan).digest, fields=fields)

    def commit(self, kind, name, *parents, actor="agent", **more):
        return self.peer.commit(Proposal(kind, self.lineage, name, parents, actor=actor, **more))

    def start(self, name, *parents, kind="tool", **more):
        return self.commit(kind, name, *parents, **more)

    def end(self, step, name=None, status="ok", **fields):
        key = f"{step.name}.out"
        outcome = self.commit(
            "outcome", name or step.name, step, fields={key: 1, **fields}, record={"status": status}
        )
        return Parent(outcome, [key])

    def do(self, name, *parents, **more):
        return self.end(self.start(name, *parents, **more))

    def refused(self, name, *parents, **more):
        with pytest.raises(fednode.Refused) as raised:
            self.start(name, *parents, **more)
        self.last = raised.value
        return {rule.removeprefix("builtin:plan-") for rule in raised.value.rules}

    def vouch(self, edge, *evidence, actor="witness", status="passed"):
        record = {"status": status, "evidence": evidence}
        self.commit("verification", "evidence", edge.ref, actor=actor, record=record)

    def state(self, id):
        return PlanStatus.of(self.peer.query(self.lineage), self.lineage).states[id]


@pytest.fixture
def bind(bank, lineage):
    yield lambda plan, **options: Bound(bank, lineage, plan, options)
    review = bank.replay(lineage)
    assert review.decisions
    assert not review.differing
    assert not review.not_rechecked


@pytest.mark.parametrize(
    ("plan", "digits", "options", "why"),
    [
        (PAYING, 20, {}, "has the digest"),
        (plan_of(node("a", "loop")), 64, {}, "UNBOUNDED_LOOP"),
        (PAYING, 64, {"nodes": ["other"]}, "not in the plan"),
        (PAYING, 64, {"max_cost": float("nan")}, "options"),
        (PAYING, 64, {"max_second": 1}, "max_second"),
    ],
)
def test_only_a_ready_plan_binds_by_its_full_digest(bank, lineage, plan, digits, options, why):
    name, fields = parse_contract(plan).digest[:digits], {"plan": plan, "options": options}
    with rejected(bank, "invalid-input", why):
        bank.commit(Proposal("binding", lineage, name, fields=fields))


def test_only_allowed_nodes_of_the_plan_run(bind):
    run = bind(plan_of(node("a"), node("b")), nodes=["a"])
    assert run.refused("c") == {"node"}
    assert run.state("b") == "PROPOSED"
    assert run.refused("b") == {"allowed"}
    assert run.state("b") == "DENIED"
    assert run.refused("a", kind="delegation") == {"actor"}


def test_edges_order_nodes_and_carry_artifacts(bind):
    run = bind(plan_of(node("a"), node("b", after=["a"]), node("c", control_after=["a"])))
    step = run.start("a")
    assert run.refused("c", step) == {"order"}
    assert run.refused("b", step) == {"order", "artifact"}
    made = run.end(step, secret=2)
    for wrong in (step, made.ref, Parent(made.ref, ["a.out", "secret"])):
        assert "artifact" in run.refused("b", wrong)
    assert run.refused("c", made) == {"undeclared"}
    run.start("b", made)
    run.start("c", step)
    assert run.state("b") == run.state("c") == "AUTHORIZED"


def test_a_failure_halts_what_follows(bind):
    run = bind(plan_of(node("a"), node("b", after=["a"])))
    failed = run.end(run.start("a"), status="failed")
    assert run.state("a") == "HALTED"
    assert run.refused("b", failed) == {"order", "halted", "artifact"}
    assert run.refused("a") == {"once"}


def test_a_reducer_needs_every_worker_in_order(bind):
    run = bind(plan_of(node("a"), node("b"), node("sum", "reducer", ["a", "b"])))
    a, b = run.do("a"), run.do("b")
    assert run.refused("sum", a) == {"fan-in"}
    assert "Expected 2 inputs, received 1. Missing: b." in run.last.reason
    assert run.refused("sum", b, a) == {"input-order"}
    run.start("sum", a, b)


def test_a_node_runs_once_unless_it_is_resolved_as_retry(bind, bank):
    run = bind(plan_of(node("a")))
    step = run.start("a")
    assert run.refused("a") == {"once"}
    bank.resolve(step, "retry")
    run.do("a")
    assert run.refused("a") == {"once"}


def test_a_loop_keeps_to_its_cap(bind):
    run = bind(plan_of(loop("fix", 2), node("next", after=["fix"])))
    first = run.do("fix")
    assert "order" in run.refused("next", first)
    assert run.refused("fix") == {"pass"}
    second = run.do("fix", first)
    assert run.refused("fix", second) == {"iterations"}
    assert run.state("fix") == "HALTED"


def test_parallel_nodes_keep_to_the_budget_and_apart(bind):
    writer = node("d", control_after=["a"], writes=["file"])
    run = bind(plan_of(node("a"), node("b", reads=["file"]), node("c"), writer, max_parallel=2))
    a, b = run.start("a"), run.start("b")
    assert run.refused("c") == {"parallel"}
    run.end(a)
    assert run.refused("d") == {"conflict"}
    run.end(b)
    run.start("d")


def test_the_cap_on_time(bind):
    assert bind(plan_of(node("a")), max_seconds=0).refused("a") == {"time"}


@pytest.mark.parametrize("reported", [8, "a lot", -1])
def test_the_cap_on_cost(bind, reported):
    run = bind(plan_of(*map(node, "abc")), max_cost=10, costs={"a": 3, "b": 8, "c": 3})
    step = run.start("a")
    assert run.refused("b") == {"cost"}
    run.end(step, cost=reported)
    assert run.refused("c") == {"cost"}


def test_a_verifier_is_another_actor_with_only_its_declared_inputs(bind):
    run = bind(plan_of(node("a"), node("notes"), verifier("check", "a")))
    made, notes = run.do("a"), run.do("notes")
    for who in ({}, {"actor": None}, {"actor": "checker", "queued": True}):
        assert run.refused("check", made, **who) == {"verifier-actor"}
    assert run.refused("check", made, notes.ref, actor="checker") == {"verifier-inputs"}
    assert run.refused("check", made, actor="checker", fields={"hint": 1}) == {"verifier-inputs"}
    assert run.state("a") == "OBSERVED"
    checked = run.do("check", made, actor="checker", fields={"a.out": 1})
    assert run.state("a") == "OBSERVED"
    run.vouch(checked, "checks")
    assert run.state("a") == "VERIFIED"


@pytest.mark.parametrize(
    ("gated", "rule"),
    [
        (node("a", "human_gate"), "gate"),
        (effect("a", authority="HUMAN"), "gate"),
        (effect("a"), "authority"),
    ],
)
def test_a_gate_or_an_unnamed_effect_needs_an_approval(bind, bank, gated, rule):
    run = bind(plan_of(gated))
    assert run.refused("a") == {rule}
    approval = bank.approve(run.last.refusal, actor="person")
    assert run.refused("a", approval, fields={"changed": True}) == {rule}
    run.do("a", approval)
    assert "once" in run.refused("a", approval)


def test_an_effect_needs_a_receipt_from_another_actor(bind):
    run = bind(plan_of(effect("pay"), node("tell", after=["pay"])), nodes=["pay", "tell"])
    paid = run.do("pay")
    run.vouch(paid, "receipt", actor="agent")
    assert run.refused("tell", paid) == {"receipt"}
    run.vouch(paid, "receipt")
    run.start("tell", paid)


def test_a_terminal_node_is_verified_only_by_its_evidence(bind):
    run = bind(plan_of(node("a")))
    made = run.do("a")
    run.vouch(made, "checks", actor="agent")
    run.vouch(made, "checks", actor=None)
    run.vouch(made, "something-else")
    assert run.state("a") == "OBSERVED"
    run.vouch(made, "checks")
    assert run.state("a") == "VERIFIED"
    run.vouch(made, "checks", status="failed")
    run.vouch(made, "checks")
    assert run.state("a") == "HALTED"
