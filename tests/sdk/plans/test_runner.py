import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

import fednode
from fednode import PlanRunner, PlanStatus, Work
from tests.support.governed_plans import PAYING, loop, node, plan_of, verifier
from tests.support.peers import BANK, VENDOR
from tests.support.sites import rejected

pytestmark = pytest.mark.parametrize("site", ["served"], indirect=True)

KILLED_WHILE_PAYING = """
import os, signal, sys, fednode
from tests.support.governed_plans import PAYING
work = {"quote": lambda _: {"quote.out": 9}, "pay": lambda _: os.kill(os.getpid(), signal.SIGKILL)}
options = {"nodes": ["quote", "pay"]}
fednode.PlanRunner(fednode.connect(sys.argv[1]), sys.argv[2], PAYING, work, options=options).run()
"""


def noting(plan, calls):
    def work(one):
        return lambda inputs: calls.append((one["id"], inputs)) or dict.fromkeys(one["produces"], 1)

    return {one["id"]: work(one) for one in plan["nodes"]}


def test_a_batch_runs_in_parallel_and_its_reducer_in_order(bank, lineage):
    both = threading.Barrier(2, timeout=30)
    plan = plan_of(
        node("a", produces=["part"]),
        node("b", produces=["part"]),
        node("sum", "reducer", ["b", "a"], consumes=["part"]),
    )

    def part(value):
        both.wait()
        return {"part": value}

    work = {"a": lambda _: part("a"), "b": lambda _: part("b"), "sum": lambda i: {"sum.out": i}}
    status = PlanRunner(bank, lineage, plan, work).run()
    assert bank.get(status.outcomes["sum"]).fields == {"sum.out": {"part": ["b", "a"]}}
    assert status.owed == {"sum": ["checks"]}


def test_a_killed_runner_repeats_no_effect(site, bank, lineage):
    command = [sys.executable, "-c", KILLED_WHILE_PAYING, site.peers[BANK], lineage]
    killed = subprocess.run(command, cwd=Path(__file__).parents[3], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    calls = []
    runner = PlanRunner(bank, lineage, PAYING, noting(PAYING, calls))
    doubt = runner.run().in_doubt
    assert (list(doubt), calls) == (["pay"], [])
    bank.resolve(doubt["pay"], "retry")
    assert runner.run() == runner.run()
    assert calls == [("pay", {"quote.out": 9})]


def test_a_repeated_request_changes_nothing(bank, lineage):
    calls = []
    runner = PlanRunner(bank, lineage, PAYING, noting(PAYING, calls), actor="agent")
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(runner.advance, ["1"] * 3))) == 1
    gate, idle = runner.advance("2"), runner.advance("3")
    bank.approve(gate, actor="person")
    size = bank.status()["size"]
    assert [runner.advance("2"), runner.advance("3")] == [gate, idle]
    assert (bank.status()["size"], len(calls)) == (size, 1)
    assert runner.advance("4").name == calls[1][0] == "pay"


def test_a_denied_node_is_not_asked_for_again(bank, lineage):
    calls = []
    runner = PlanRunner(bank, lineage, PAYING, noting(PAYING, calls), actor="agent")
    refusal = runner.run().waiting["pay"]
    bank.approve(refusal, actor="person")
    bank.deny(refusal, actor="cfo", note="Not this quarter.")
    size, status = bank.status()["size"], runner.run()
    assert (status.waiting, bank.status()["size"], len(calls)) == ({}, size, 1)
    assert status.denied["pay"].endswith("Denied by cfo: Not this quarter.")
    assert PlanStatus.of(bank.query(lineage), lineage) == status
    assert (runner.advance("1").name == "pay", list(bank.waiting(lineage))) == (False, [])


def test_drift_is_refused(bank, lineage):
    plan = plan_of(node("a", consumes=["topic"]))
    work = noting(plan, [])
    PlanRunner(bank, lineage, plan, work, inputs={"topic": 1}).run()
    for changed, options, inputs, why in [
        ({**plan, "goal": "Another."}, None, {"topic": 1}, "another plan"),
        (plan, {"max_cost": 1}, {"topic": 1}, "other options"),
        (plan, None, {"topic": 2}, "ran with"),
        (plan, None, {}, "not in `inputs`"),
    ]:
        with rejected(bank, "invalid-input", why):
            PlanRunner(bank, lineage, changed, work, inputs=inputs, options=options).run()


def test_a_loop_exits_and_a_failure_halts_only_its_branch(bank, lineage):
    def fix(inputs):
        count = inputs.get("fix.out", 0) + 1
        return {"fix.out": count, "exit": "good" if count == 3 else None}

    plan = plan_of(loop("fix", 5), node("bad"), node("never", after=["bad"]))
    status = PlanRunner(bank, lineage, plan, {"fix": fix, "bad": dict, "never": dict}).run()
    assert status.states == {"fix": "OBSERVED", "bad": "HALTED", "never": "PROPOSED"}
    assert bank.get(status.outcomes["fix"]).fields["fix.out"] == 3
    assert "did not produce" in bank.get(status.outcomes["bad"]).fields["error"]


def test_a_late_reply_is_picked_up(site, bank, lineage):
    orders = []
    work = {"a": Work(orders.append, to=VENDOR)}
    runner = PlanRunner(bank, lineage, plan_of(node("a")), work, actor="agent")
    assert runner.run().states == {"a": "AUTHORIZED"}
    with site.vendor.accept(orders[0], actor="screener") as job:
        job.reply({"a.out": "clear"})
    assert bank.get(runner.run().outcomes["a"]).fields == {"a.out": "clear"}
    assert len(orders) == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_work_runs_on_the_callers_loop(bank, lineage, backend):
    async def work(_):
        await anyio.lowlevel.checkpoint()
        return {"a.out": threading.get_ident(), "b.out": 1}

    async def main():
        runner = PlanRunner(bank, lineage, plan_of(node("a"), node("b")), {"a": work, "b": work})
        assert (await runner.aadvance("1")).name == "a"
        await runner.arun()
        for id in "ab":
            await runner.arecord_evidence(id, "checks", actor="ci")
        return await runner.astatus()

    status = anyio.run(main, backend=backend)
    assert status.verified
    assert bank.get(status.outcomes["a"]).fields["a.out"] == threading.get_ident()


def test_an_auditor_rechecks_a_whole_run_without_its_artifacts(
    site, bank, lineage, audit, shared, tmp_path
):
    plan = json.loads((shared / "vectors/plans/protected-release.json").read_text())

    def connect(scope, actor):
        bank.create_token(scope, actor, out=tmp_path / actor)
        return fednode.connect(tmp_path / actor)

    with (
        connect("agent", "builder") as builder,
        connect("agent", "checker") as checker,
        connect("approver", "person") as person,
    ):
        work = noting(plan, [])
        work["verify"] = Work(work["verify"], peer=checker)
        runner = PlanRunner(builder, lineage, plan, work, inputs={"release.scope": "v1"})
        assert runner.run() == runner.run()
        person.approve(runner.status().waiting["publish"])
        with pytest.raises(fednode.FednodeError, match="cannot vouch"):
            runner.record_evidence("scope", "source-head")
        for id, evidence in runner.run().owed.items():
            runner.record_evidence(id, *evidence, peer=person)
    audit.fetch(lineage, audit.grant(lineage, reveal=["plan", "options"]))
    report = audit.verify()
    assert report, report.findings
    assert report.rechecked_refs >= {one.ref for one in bank.query(lineage) if one.decision}
    assert any(one.withheld for one in report.nodes)
    assert PlanStatus.of(report.nodes, lineage).verified
    with pytest.raises(fednode.FednodeError, match="missing"):
        PlanStatus.of([one for one in report.nodes if one.seq != 2], lineage)


def interrupted(_):
    raise KeyboardInterrupt


def test_work_must_be_a_step(bank, lineage):
    with rejected(bank, "invalid-input"):
        PlanRunner(bank, lineage, PAYING, {"pay": Work(dict, kind="verification")})


def test_an_idempotent_effect_is_not_resumed_in_a_closed_run(bank, lineage):
    calls = []
    work, options = noting(PAYING, calls), {"nodes": ["quote", "pay"]}
    with pytest.raises(KeyboardInterrupt):
        crashing = work | {"pay": Work(interrupted, idempotent=True)}
        PlanRunner(bank, lineage, PAYING, crashing, options=options).run()
    bank.run(lineage).close()
    resumed = work | {"pay": Work(work["pay"], idempotent=True)}
    assert "pay" in PlanRunner(bank, lineage, PAYING, resumed).run().in_doubt
    assert [id for id, _ in calls] == ["quote"]


def test_an_author_cannot_resolve_their_own_verifier(bank, lineage):
    plan = plan_of(node("draft"), verifier("review", "draft"))
    work = {"draft": lambda _: {"draft.out": 1}, "review": Work(interrupted, actor="checker")}
    runner = PlanRunner(bank, lineage, plan, work, actor="author")
    with pytest.raises(KeyboardInterrupt):
        runner.run()
    doubted = runner.status().in_doubt["review"]
    with rejected(bank, "invalid-input", "produces"):
        bank.resolve(doubted, "ok", actor="author")
    bank.resolve(doubted, "ok", {"review.out": 1}, actor="author")
    assert runner.status().states == {"draft": "OBSERVED", "review": "HALTED"}


def test_only_an_approver_vouches_for_a_persons_evidence(site, bank, lineage, tmp_path):
    plan = plan_of(node("draft"))
    plan["anchors"].append({"id": "signed", "type": "human", "nodes": ["draft"]})
    runner = PlanRunner(bank, lineage, plan, noting(plan, []), actor="writer")
    runner.run()
    for scope in ("agent", "operator", "approver"):
        bank.create_token(scope, scope, out=tmp_path / scope)
        with fednode.connect(tmp_path / scope) as holder:
            runner.record_evidence("draft", "checks", peer=holder)
            assert runner.status().owed == {"draft": ["signed"]}
            if scope == "approver":
                runner.record_evidence("draft", "signed", peer=holder)
            else:
                with rejected(bank, "forbidden", "'signed'"):
                    runner.record_evidence("draft", "checks", "signed", peer=holder)
    assert runner.status().verified
