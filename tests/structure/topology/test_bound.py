import json
import random
from contextlib import contextmanager, suppress

import pytest

import fednode
from fednode.admission.state import BINDING
from fednode.graph.proposal import Proposal
from fednode.integrations.cage_export import export_run
from fednode.partition.commit.stored_facts import StoredFacts
from fednode.structure.topology import cage
from tests.support.sites import embedded, lineage, rejected  # noqa: F401

TOPOLOGY = {
    "nodes": ["plan", "work", "check", "ship"],
    "parentEdges": {"work": ["plan", "check"], "check": ["work"], "ship": ["check", "plan"]},
    "terminalNode": "ship",
}


@pytest.fixture
def bank(embedded):  # noqa: F811
    return embedded.bank


@pytest.fixture
def name(lineage):  # noqa: F811
    return lineage


@pytest.fixture
def audit(embedded, name, tmp_path):  # noqa: F811
    def verify():
        embedded.bank.disclose(name, out=tmp_path / "run.fedproof")
        return fednode.verify(tmp_path / "run.fedproof", trust=embedded.peers.manifest)

    return verify


def do(run, node, *parents):
    with run.step("tool", node, **({"parents": parents} if parents else {})) as step:
        return step


@contextmanager
def refused(code):
    with pytest.raises(fednode.Refused, match=code) as raised:
        yield raised


def test_an_illegal_step_never_runs_and_the_run_is_checked_again(bank, name, audit):
    run, ran = bank.run(name, topology=TOPOLOGY), []
    plan = do(run, "plan")
    do(run, "work")
    with refused("ILLEGAL_EXECUTED_EDGE"):
        run.call("tool", "check", lambda: ran.append(1), parents=[plan])
    with refused("UNKNOWN_NODE"):
        do(run, "other")
    do(run, "check")
    review, report = bank.replay(name), audit()
    assert not ran
    assert (review.decisions, review.differing, review.not_rechecked) == (5, [], [])
    assert (report.verdict, report.rechecked) == ("verified", 5)


def test_a_run_resumes_only_under_the_same_binding(bank, name, tmp_path):
    file, ran = tmp_path / "topology.json", []
    file.write_text(json.dumps(dict(reversed(TOPOLOGY.items()))))
    for topology in (TOPOLOGY, file):
        bank.run(name, topology=topology).call("tool", "plan", lambda: ran.append(1))
    assert ran == [1]
    with rejected(bank, "key-conflict"):
        bank.run(name, topology=TOPOLOGY | {"terminalNode": "plan"})
    with rejected(bank, "key-conflict"):
        bank.run(name, topology=TOPOLOGY, joins=["work"])
    with refused("UNKNOWN_NODE"):
        bank.run(name).commit("tool", "other")


@pytest.mark.parametrize(
    "given",
    [
        {"topology": {}},
        {"joins": ["work"]},
        {"topology": TOPOLOGY, "joins": "work"},
        {"topology": TOPOLOGY, "gates": {"shop": ["check"]}},
        {"topology": TOPOLOGY, "max_passes": {"work": 0}},
        {"topology": TOPOLOGY | {"attestationNodes": []}, "gates": {"ship": ["check"]}},
    ],
)
def test_an_unsound_binding_is_rejected(bank, name, given):
    with rejected(bank, "invalid-input"):
        bank.run(name, **given)


def test_a_binding_comes_first_and_has_its_digest(bank, name):
    with rejected(bank, "invalid-input", "digest"):
        bank.commit(Proposal("binding", name, "0" * 64, [], {"topology": TOPOLOGY}))
    bank.run(name).commit("tool", "plan")
    with rejected(bank, "invalid-input", "first node"):
        bank.run(name, topology=TOPOLOGY)


def test_a_loop_needs_a_step_so_far(bank, name):
    with refused("UNRESOLVABLE_CONTRACTION_CYCLE"):
        do(bank.run(name, topology=TOPOLOGY), "ship")


def test_a_gate_must_have_succeeded_on_every_path(bank, name):
    run = bank.run(name, topology=TOPOLOGY, gates={"ship": ["check"]})
    plan, _ = do(run, "plan"), do(run, "work")
    with suppress(ValueError), run.step("tool", "check"):
        raise ValueError("it does not pass")
    with refused("GATE_SKIPPED"):
        do(run, "ship")
    do(run, "work")
    check = do(run, "check")
    for parents in ([], [plan], [check, plan]):
        with refused("GATE_SKIPPED"):
            run.commit("tool", "ship", parents=parents)
    assert do(run, "ship", check).outcome


@pytest.mark.parametrize("joins", [[], ["work"]])
def test_parallel_runs_join_only_by_option_and_go_stale(bank, name, joins):
    run = bank.run(name, topology=TOPOLOGY, joins=joins)
    plan = do(run, "plan")
    workers = [do(run, "work", plan) for _ in range(3)]
    if joins:
        again = do(run, "work", do(run, "check", *workers))
        assert do(run, "check", again).outcome
    with refused("not the newest"):
        do(run, "check", *workers)


def test_passes_are_capped_and_a_refusal_is_no_pass(bank, name):
    run = bank.run(name, topology=TOPOLOGY, max_passes={"work": 2})
    first, _ = do(run, "work"), do(run, "check")
    with refused("ILLEGAL_EXECUTED_EDGE"):
        do(run, "work", first)
    do(run, "work"), do(run, "check")
    with refused("TOO_MANY_PASSES"):
        do(run, "work")


def test_whatever_is_admitted_exports_as_a_valid_bundle(bank, name):
    chance = random.Random(6)
    run = bank.run(name, topology=TOPOLOGY)
    outside = bank.run(f"{name}-other").commit("tool", "elsewhere")
    do(run, "plan")
    for _ in range(60):
        nodes = list(bank.query(name))
        recent = [outside, nodes[-1], *[node for node in nodes if node.kind != "refusal"][-4:]]
        parents = chance.sample(recent, chance.randint(0, 2))
        with suppress(fednode.Refused):
            do(run, chance.choice(TOPOLOGY["nodes"]), *parents)
    exported = json.loads(export_run(bank.query(name), name).bundle)
    assert 10 < len(exported["steps"]) < 60
    assert cage.check_bundle(exported, TOPOLOGY) == []


@pytest.mark.parametrize(("fault", "finding"), [("admits", "decision"), ("ignores", "unbound")])
def test_an_owner_who_breaks_the_binding_is_caught(bank, name, audit, fault, finding):
    run, lookup = bank.run(name, topology=TOPOLOGY), StoredFacts.lookup
    do(run, "work")
    with pytest.MonkeyPatch.context() as patch:
        if fault == "admits":
            patch.setattr("fednode.admission.decide.breaches", lambda case: [])
        else:
            patch.setattr(
                StoredFacts,
                "lookup",
                lambda facts, role, key: None if role == BINDING else lookup(facts, role, key),
            )
        do(run, "plan")
    report = audit()
    assert len(bank.replay(name).differing) == 1
    assert (report.verdict, [one.code for one in report.findings]) == ("invalid", [finding])
