"""A bound run that is resumed from its stored state is judged as if it had been read whole."""

import sqlite3
from contextlib import closing, suppress
from random import Random

import pytest

import fednode
from fednode import Proposal
from fednode.admission.builtin import bindings
from fednode.daemon.local import LocalFederation
from fednode.partition.commit import bound_runs
from fednode.sdk.plans.runner import PlanRunner
from tests.support.governed_plans import loop, plan_of
from tests.support.peers import BANK, cli

NAMES = ["a", "b", "c"]
EDGES = {"a": ["a", "b"], "b": ["a"], "c": ["a", "b"]}
TOPOLOGY = {"nodes": NAMES, "parentEdges": EDGES, "terminalNode": "c"}
RUNS = [f"{BANK}/one", f"{BANK}/two"]


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Two runs that take turns then never find their folds in memory."""
    monkeypatch.setattr(bindings, "_MOST_FOLDS", 1)
    monkeypatch.setattr(bound_runs, "NODES_BETWEEN", 3)
    return LocalFederation(tmp_path, [BANK])[BANK]


def wander(peer, count):
    """Steps with any recent parents, and batches that are rolled back after they were judged."""
    random, nodes = Random(1), []
    for run in RUNS:
        peer.run(run).bind(TOPOLOGY, joins=["a", "b"], gates={"c": ["b"]}, max_passes={"b": 6})
        nodes += peer.commit_many(Proposal("tool", run, name) for name in "ab")
    for _ in range(count):
        run = random.choice(RUNS)
        recent = [one for one in nodes if one.lineage == run and one.kind != "refusal"][-4:]
        step = Proposal("tool", run, random.choice(NAMES), random.choices(recent, k=2))
        if random.random() < 0.2:
            with pytest.raises(fednode.FednodeError, match="no earlier proposal"):
                peer.commit_many(
                    [*[Proposal("tool", run, "a")] * 4, Proposal("tool", run, "a", ["x"])]
                )
        (node,) = peer.commit_many([step])
        nodes.append(node)
        if node.kind == "tool":
            nodes.append(peer.commit(Proposal("outcome", run, node.name, [node])))
    return nodes


def test_a_topology_decides_the_same(directory):
    with fednode.open(directory) as peer:
        nodes = wander(peer, 120)
        review = peer.replay()
    assert (review.decisions, review.differing, review.not_rechecked) == (124, [], [])
    reasons = " ".join(str(node.record) for node in nodes if node.kind == "refusal")
    assert all(code in reasons for code in ("ILLEGAL_EXECUTED", "GATE_SKIPPED", "TOO_MANY_PASSES"))
    cli("fsck", "-C", directory)


def test_a_plan_keeps_its_passes_and_costs_but_stores_no_cost(directory):
    plan, passes = plan_of(loop("draft", 20)), []

    def draft(_inputs):
        passes.append(1)
        peer.commit_many([Proposal("tool", RUNS[1], "a")])
        return {"draft.out": 1, "cost": 1.0625}

    with fednode.open(directory) as peer:
        peer.run(RUNS[1]).bind(TOPOLOGY)
        with suppress(fednode.Refused):
            PlanRunner(peer, RUNS[0], plan, {"draft": draft}, options={"max_cost": 6}).run()
        (refusal,) = peer.query(RUNS[0], kind="refusal")
        assert (len(passes), "plan-cost" in str(refusal.record)) == (6, True)
        assert not peer.replay().differing
    cli("fsck", "-C", directory)
    with closing(sqlite3.connect(directory / "store.sqlite")) as database:
        stored = str(
            database.execute("SELECT value FROM meta WHERE name GLOB 'bound *'").fetchall()
        )
    assert "draft" in stored
    assert "0625" not in stored


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM meta WHERE name = (SELECT min(name) FROM meta WHERE name GLOB 'bound *')",
        "UPDATE meta SET value = replace(value, 'true', 'false') WHERE name GLOB 'bound *'",
    ],
)
def test_fsck_notices_a_wrong_state(directory, damage):
    with fednode.open(directory) as peer:
        wander(peer, 20)
    with closing(sqlite3.connect(directory / "store.sqlite")) as database, database:
        database.execute(damage)
    assert "the stored state of" in cli("fsck", "-C", directory, expect=1).out
