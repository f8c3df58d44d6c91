"""A new plan runner reads the plan's state, which is what the whole run would give."""

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN, store
from fednode import PlanRunner, PlanStatus, Proposal
from fednode.daemon.local import LocalFederation
from fednode.errors import Forbidden
from fednode.partition.auth.caller import Caller
from fednode.partition.commit import bound_runs
from fednode.partition.plan_progress import progress_of
from tests.support.governed_plans import PAYING, effect, loop, plan_of
from tests.support.peers import BANK, cli

WORK = {id: lambda _, id=id: {f"{id}.out": 1, "cost": 1} for id in ("quote", "pay")}


def refusals(peer, size):
    return store(peer, [Proposal("tool", RUN, "stray")] * size)


def evidence(peer, size):
    (quote,) = peer.query(RUN, kind="outcome")
    record = {"status": "passed", "evidence": []}
    store(peer, [Proposal("verification", RUN, "quote", [quote], record=record)] * size)


@pytest.mark.parametrize("history", [refusals, evidence])
def test_a_new_runner_does_not_read_the_run(history, tmp_path, counting):
    def work(size):
        directory = LocalFederation(tmp_path / str(size), [BANK])[BANK]
        with fednode.open(directory) as peer:
            PlanRunner(peer, RUN, PAYING, WORK).advance("first")
            history(peer, size)
        with fednode.open(directory) as peer, counting() as counted:
            assert PlanRunner(peer, RUN, PAYING).status().states["quote"] == "VERIFIED"
            assert PlanRunner(peer, RUN, PAYING, WORK).advance("next").name == "pay"
        return counted

    small, large = work(32), work(320)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


@pytest.mark.parametrize("history", [refusals, evidence])
def test_nor_does_it_once_a_cost_is_erased(history, tmp_path, counting):
    def work(size):
        directory = LocalFederation(tmp_path / str(size), [BANK])[BANK]
        with fednode.open(directory) as peer:
            runner = PlanRunner(peer, RUN, PAYING, WORK, options={"max_cost": 9})
            runner.advance("first")
            peer.erase(runner.status().outcomes["quote"], ["cost"])
        with fednode.open(directory) as peer:
            history(peer, size)
        with fednode.open(directory) as peer:
            with counting() as counted:
                status = PlanRunner(peer, RUN, PAYING).status()
                pay = PlanRunner(peer, RUN, PAYING, WORK).advance("next")
            assert status == PlanStatus.of(peer.query(RUN, at=pay.index), RUN)
            # The erased cost is never taken for none.
            assert (pay.kind, pay.name) == ("refusal", "pay")
            assert "absent" in {failure["cause"] for failure in pay.record["failures"]}
        cli("fsck", "-C", directory)
        return counted

    small, large = work(32), work(320)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


@pytest.mark.parametrize("between", [1, 3])
def test_the_state_is_that_of_the_whole_run(between, tmp_path, monkeypatch):
    monkeypatch.setattr(bound_runs, "NODES_BETWEEN", between)
    directory = LocalFederation(tmp_path, [BANK])[BANK]
    plan, exits = plan_of(loop("quote", 5), effect("pay", ["quote"])), iter([None, None, "good"])
    work = WORK | {"quote": lambda _: {"quote.out": 1, "cost": 1, "exit": next(exits)}}

    def runner():
        new = PlanRunner(peer, RUN, plan, work, options={"max_cost": 9}, actor="agent")
        new.bind()
        assert new.status() == PlanStatus.of(peer.query(RUN), RUN)
        return new

    with fednode.open(directory) as peer:
        for number in range(4):
            runner().advance(str(number))
        peer.approve(runner().status().waiting["pay"], actor="boss")
        runner().run()
        # Admission can no longer add up the costs, which the state does not need.
        peer.erase(runner().status().outcomes["quote"], ["cost"])
        for name in ("checks", "receipt"):
            runner().record_evidence("pay", name, actor="witness")
        assert runner().status().verified
    cli("fsck", "-C", directory)


def test_a_token_for_another_lineage_is_not_told(tmp_path):
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        PlanRunner(peer, RUN, PAYING, WORK).run()
        with pytest.raises(Forbidden):
            progress_of(
                peer.endpoint._peer.coordinator.partition.store,
                RUN,
                Caller(scope="agent", actor="agent", lineage=f"{BANK}/other"),
            )
