"""At ten times the history, the same operation does at most 1.5 times the work. None is timed."""

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import POLICY, RUN, SHAPES, chain, store
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK

CALLS = 3


def work_of(build, size, folder, counting):
    directory = LocalFederation(folder, [BANK])[BANK]
    with fednode.open(directory) as peer:
        peer.set_policy(POLICY)
        start = build(peer, size, folder)
    # Opened again, so that no cache of the writer's holds the history.
    with fednode.open(directory) as peer:
        operation = start(peer)
        operation(0)
        with counting() as work:
            for number in range(1, 1 + CALLS):
                operation(number)
    assert work["steps"] and work["calls"]
    return work


def growth(build, size, folder, counting):
    small, large = (work_of(build, n, folder / str(n), counting) for n in (size, 10 * size))
    return {sort: large[sort] / small[sort] for sort in small}


@pytest.mark.parametrize("name", SHAPES)
def test_cost_does_not_follow_history(name, tmp_path, counting):
    shape = SHAPES[name]
    ratios = growth(shape.build, max(shape.size // 20, min(shape.size, 10)), tmp_path, counting)
    assert max(ratios.values()) <= BOUND, ratios


def test_the_count_notices_a_reread(tmp_path, counting):
    def reread(peer, size, _folder):
        store(peer, chain(RUN, size))
        return lambda peer: lambda _: list(peer.query(RUN, headers_only=True))

    assert min(growth(reread, 20, tmp_path, counting).values()) > 5


def test_the_count_notices_work_inside_the_peer(tmp_path, counting, monkeypatch):
    monkeypatch.setattr("fednode.admission.rule_index.opening_of", lambda _when: None)
    assert growth(SHAPES["rules"].build, 10, tmp_path, counting)["calls"] > BOUND


def test_a_step_under_a_hand_off_reads_neither_side_again(tmp_path, counting):
    pytest.importorskip("agents")
    from fednode.integrations.openai_agents.handoffs import HandOff

    def hand_off(peer, size, _folder):
        store(peer, chain(RUN, size))

        def start(peer):
            run = peer.run(RUN, actor="triage")
            order = run.delegate("help", to=BANK, delegate="helper", key="order")
            job = HandOff(run, order, run.cursor.get()).job
            for _ in range(size):
                job.commit("tool", "work", labels=["pii"])
            return lambda _: (job.commit("tool", "work"), run.commit("tool", "meanwhile"))

        return start

    assert max(growth(hand_off, 20, tmp_path, counting).values()) <= BOUND


def test_a_refusal_in_a_planned_run_does_not_read_the_earlier_ones(tmp_path, counting):
    from fednode.sdk.plans.runner import PlanRunner
    from tests.support.governed_plans import PAYING

    stray = fednode.Proposal("tool", RUN, "stray")

    def planned(peer, size, _folder):
        PlanRunner(peer, RUN, PAYING, {"quote": lambda _: {"quote.out": 1}}).run()
        assert {node.kind for node in store(peer, [stray] * size)} == {"refusal"}
        return lambda peer: lambda _: peer.commit_many([stray])

    assert max(growth(planned, 50, tmp_path, counting).values()) <= BOUND


@pytest.mark.parametrize("fields", [["n"], ["said"]], ids=["short", "sought"])
def test_erasing_a_whole_run_is_linear(fields, tmp_path, counting):
    def work(size):
        with fednode.open(LocalFederation(tmp_path / str(size), [BANK])[BANK]) as peer:
            store(peer, chain(RUN, size))
            with counting() as counted:
                peer.erase(RUN, fields)
            assert all(node.erased == fields for node in peer.query(RUN, kind="tool"))
        return counted

    small, large = work(40), work(400)
    assert all(large[sort] <= 10 * BOUND * small[sort] for sort in small), (small, large)


@pytest.mark.parametrize("bound_to", ["topology", "plan"])
def test_a_bound_run_is_not_read_again_after_a_restart(bound_to, tmp_path, counting):
    from fednode.sdk.plans.runner import PlanRunner
    from tests.support.governed_plans import PAYING

    step = fednode.Proposal("tool", RUN, "turn")

    def work(size):
        directory = LocalFederation(tmp_path / str(size), [BANK])[BANK]
        with fednode.open(directory) as peer:
            if bound_to == "plan":
                PlanRunner(peer, RUN, PAYING, {"quote": lambda _: {"quote.out": 1}}).run()
            else:
                peer.run(RUN).bind({"nodes": ["turn"], "parentEdges": {}, "terminalNode": "turn"})
            store(peer, [step] * size)
        with fednode.open(directory) as peer, counting() as counted:
            peer.commit_many([step])
        return counted

    small, large = work(32), work(320)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


def test_retrying_a_step_in_doubt_does_not_read_what_came_after(tmp_path, counting):
    def doubted(peer, size, _folder):
        runs = [f"{RUN}-{number}" for number in range(1 + CALLS)]
        for run in runs:
            peer.resolve(store(peer, chain(run, size))[0], "retry")
        fields = {run: next(peer.query(run)).fields for run in runs}

        def retry(peer, run):
            with peer.run(run, actor="agent").step("tool", "turn", fields[run]) as step:
                assert peer.get(step.node).key == "turn#1/again"

        return lambda peer: lambda number: retry(peer, runs[number])

    assert max(growth(doubted, 10, tmp_path, counting).values()) <= BOUND


def test_resuming_a_paused_agent_reads_only_the_end_of_its_run(tmp_path, counting):
    pytest.importorskip("agents")
    from fednode.integrations.openai_agents.paused_turn import calls_in, turn_of

    output = [{"call_id": "1", "name": "wire", "arguments": "{}"}]

    def paused(peer, size, _folder):
        store(peer, chain(RUN, size, "prompt"))
        peer.run(RUN).call("prompt", "model", lambda **_: output, {"input": ["go"]}, key="last")

        def resume(peer, number):
            run = peer.run(RUN)
            turn = turn_of(run, calls_in(output), ["go"])
            run._recorder.pass_over(turn.history)
            step = run.commit("prompt", "turn", parents=[])
            assert peer.get(step).key == f"turn#{size + number + 1}"

        return lambda peer: lambda number: resume(peer, number)

    assert max(growth(paused, 40, tmp_path, counting).values()) <= BOUND
