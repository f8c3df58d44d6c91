"""Taking up old work reads that work, and not all that has happened since. No label is lost."""

from itertools import combinations, islice, pairwise
from typing import TypedDict

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import QUEUE, RUN, chain, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.partition.auth.caller import Caller
from fednode.sdk.client.client import ask, node_from
from fednode.sdk.client.governance import MOST_TRACED
from fednode.sdk.plans.runner import PlanRunner
from fednode.v1 import api_pb2 as api
from tests.cost.statements import rows_read
from tests.cost.test_growth import CALLS, growth
from tests.support.governed_plans import PAYING
from tests.support.peers import BANK, VENDOR, cli, configure
from tests.support.sites import NEVER

PII = f"{BANK}:pii"


@pytest.fixture
def peer(tmp_path):
    directory = LocalFederation(tmp_path, [BANK])[BANK]
    with fednode.open(directory) as peer:
        yield peer
    cli("fsck", "-C", directory)


def requests(lineage, size):
    """Steps with keys of their own, each after the one before."""
    keys = [f"request-{number}" for number in range(size)]
    yield Proposal("tool", lineage, "turn", key=keys[0])
    yield from (Proposal("tool", lineage, "turn", [a], key=b) for a, b in pairwise(keys))


@pytest.mark.parametrize("labels", [[], ["pii"]])
def test_resolving_does_not_read_what_came_after(tmp_path, counting, labels):
    def doubted(peer, size, _folder):
        nodes = store(peer, requests(RUN, size))
        peer.commit(Proposal("tool", RUN, "read", nodes[-1:], labels=labels))

        def resolve(peer, step):
            assert (PII in peer.resolve(step, "ok").envelope.labels) == bool(labels)

        # The last first, so that no outcome is a newer gain than the one that is sought.
        return lambda peer: lambda number: resolve(peer, nodes[CALLS - number])

    size = MOST_TRACED + 10 if labels else 10
    assert max(growth(doubted, size, tmp_path, counting).values()) <= BOUND


@pytest.mark.parametrize("is_far", [False, True])
def test_resolving_does_not_read_each_set_of_labels(tmp_path, store_url, monkeypatch, is_far):
    """Earlier labels are all different. Later ones are too, or if they count, mixes of a few."""
    monkeypatch.setattr("fednode.sdk.client.governance.MOST_TRACED", 1 if is_far else 9)
    few = list("abcdefgh")

    def work(peer, run, size):
        def gain(root, sets):
            store(
                peer,
                (
                    Proposal("tool", f"{run}/{'-'.join(one)}", "read", [root], labels=one)
                    for one in sets
                ),
            )

        root = peer.commit(Proposal("tool", run, "start"))
        gain(root, ([f"before{n}"] for n in range(size)))
        step, *_, last = store(peer, requests(run, 3))
        gain(last, [["pii"]])
        mixes = [*map(list, islice(combinations(few, 4), size)), few]
        gain(root, mixes if is_far else ([f"after{n}"] for n in range(size)))
        with rows_read() as read:
            outcome = peer.resolve(step, "ok")
        expected = {"pii", *(few if is_far else ())}
        assert set(outcome.envelope.labels) == {f"{BANK}:{label}" for label in expected}
        return read.total()

    directory = LocalFederation(tmp_path, [BANK])[BANK]
    configure(directory, store=store_url or "")
    with fednode.open(directory) as peer:
        small = work(peer, f"{RUN}/small", 7)
        assert work(peer, f"{RUN}/large", 70) <= BOUND * small


@pytest.mark.parametrize("size", [2, MOST_TRACED + 10])
@pytest.mark.parametrize("where", [RUN, f"{RUN}/under"])
def test_a_resolved_step_has_an_inner_label_that_was_cleared_since(peer, size, where):
    step, *_, last = store(peer, requests(RUN, size))
    read = peer.commit(Proposal("tool", where, "read", [last]))
    end = peer.commit(Proposal("outcome", where, "read", [read], labels=["pii"]))
    peer.set_policy('[[clear]]\nlabel = "pii"\nrequire = "true"\n')
    scrub = peer.commit(Proposal("tool", where, "scrub", [end], clears=["pii"]))
    assert PII not in peer.commit(Proposal("outcome", where, "scrub", [scrub])).envelope.labels
    outcome = peer.resolve(step, "ok")
    assert PII in outcome.envelope.labels and outcome.zone == step.zone


def test_a_resolved_step_has_a_far_inner_steps_foreign_label(tmp_path):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(VENDOR, anchor_every=NEVER)
        with fednode.open(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            theirs = vendor.run(f"{VENDOR}/run").commit(
                "tool", "read", labels=["pii"], share_with=[BANK]
            )
            step, *_, last = store(bank, requests(RUN, MOST_TRACED + 10))
            bank.commit(Proposal("tool", RUN, "use", [last, theirs.ref]))
            assert f"{VENDOR}:pii" in bank.resolve(step, "ok").envelope.labels


def test_the_first_descendants_are_those_of_the_whole_walk(peer):
    nodes = [peer.commit(Proposal("tool", RUN, "a"))]
    for number in range(1, 40):
        parents = {nodes[number // 3], nodes[number * 7 % len(nodes)]}
        nodes.append(peer.commit(Proposal("tool", f"{RUN}/{number % 2}", "a", list(parents))))
    for start in nodes[:8]:
        whole = ask(peer, descendants_of=start.ref)
        for limit in (1, 5, 50):
            assert ask(peer, descendants_of=start.ref, limit=limit) == whole[:limit]
            seen = [node.ref for node in whole if node.lineage == start.lineage]
            if start.lineage != RUN:
                assert first_seen(peer, start, limit) == seen[:limit]


def first_seen(peer, start, limit):
    """By a token for the lineage of `start`."""
    request = api.QueryRequest(descendants_of=start.ref, limit=limit, headers_only=True)
    pages = peer.endpoint._api.query(Caller("operator", lineage=start.lineage), request)
    return [node_from(node).ref for page in pages for node in page.nodes]


@pytest.mark.parametrize("limit", [2, 50])
def test_descendants_that_a_token_cannot_see_are_not_walked_for_nothing(tmp_path, counting, limit):
    def hidden(peer, size, _folder):
        start = peer.commit(Proposal("tool", f"{BANK}/own", "a"))
        outside = peer.commit(Proposal("tool", RUN, "b", [start], key="request"))
        seen = [peer.commit(Proposal("tool", start.lineage, "c", [outside])).ref for _ in range(3)]
        keys = ["request", *(f"request-{number}" for number in range(size))]
        store(peer, (Proposal("tool", RUN, "turn", [a], key=b) for a, b in pairwise(keys)))

        def read(peer):
            assert first_seen(peer, start, limit) == seen[:limit]

        return lambda peer: lambda _: read(peer)

    assert max(growth(hidden, 100, tmp_path, counting).values()) <= BOUND


class Chat(TypedDict):
    turn: int


def test_resuming_a_task_does_not_read_the_threads_later_turns(tmp_path, counting):
    graphs = pytest.importorskip("langgraph.graph")
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command, interrupt

    from fednode.integrations.langgraph import current_run, govern

    above, _, thread = RUN.rpartition("/")

    def read_and_ask(state):
        current_run().call("tool", "read", lambda: 1, labels=["pii"])
        return {"turn": interrupt("go on?")}

    def paused(peer, size, _folder):
        def start(peer):
            builder = graphs.StateGraph(Chat).add_node("ask", read_and_ask)
            compiled = builder.add_edge(graphs.START, "ask").compile(InMemorySaver())
            graph = govern(compiled, peer, lineage=above, actor="agent")
            configs = [{"configurable": {"thread_id": f"{thread}{n}"}} for n in range(1 + CALLS)]
            for number, config in enumerate(configs):
                graph.invoke({"turn": 0}, config)
                *_, outcome = peer.query(run := f"{RUN}{number}")
                peer.commit(Proposal("tool", run, "turn", [outcome], key="later"))
                first, *later = requests(run, size)
                store(peer, [Proposal("tool", run, "turn", ["later"], key=first.key), *later])

            def resume(number):
                assert graph.invoke(Command(resume=1), configs[number]) == {"turn": 1}
                (outcome,) = ask(peer, lineage=f"{RUN}{number}", newest=1)
                assert outcome.name == "ask" and PII in outcome.envelope.labels

            return resume

        return start

    assert max(growth(paused, 60, tmp_path, counting).values()) <= BOUND


def called(name):
    return {"messages": [{"name": name, "args": {"pin": "4711-0815"}}]}


def test_a_call_of_an_unknown_tool_reads_only_its_steps_with_secrets(tmp_path, counting):
    pytest.importorskip("langgraph")
    from pydantic import SecretStr

    import fednode.integrations.langgraph  # noqa: F401

    def used(peer, size, _folder):
        store(peer, chain(RUN, size))
        names = [f"unlock-{size}-{number}" for number in range(1 + CALLS)]
        for name in names:
            peer.commit(Proposal("tool", RUN, name, fields={"pin": SecretStr("another")}))

        def say(peer, name):
            said = peer.get(peer.commit(Proposal("prompt", RUN, "ask", fields=called(name))))
            assert "4711-" not in str(said.fields)

        return lambda peer: lambda number: say(peer, names[number])

    assert max(growth(used, 40, tmp_path, counting).values()) <= BOUND


@pytest.mark.parametrize("how", ["erased", "answered"])
def test_a_workers_first_claim_does_not_try_the_lapsed_steps(tmp_path, counting, how):
    def work(size):
        directory = LocalFederation(tmp_path / str(size), [BANK])[BANK]
        with fednode.open(directory) as peer:
            order = peer.run(RUN).delegate("help", to=BANK)
            with peer.accept(order.ref) as job:
                for _ in range(size):
                    job.enqueue("tool", "job", {"n": 1})
                peer.erase(job.lineage, ["n"]) if how == "erased" else job.reply(done=True)
                live = peer.run(QUEUE).enqueue("tool", "job")
                with counting() as counted:
                    assert peer.claim_next().node == live
                assert len(list(peer.query(pending="queued"))) == size
        cli("fsck", "-C", directory)
        return counted

    small, large = work(5), work(50)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


def test_a_plan_runner_reads_only_what_is_new(tmp_path, counting):
    work = {"quote": lambda _: {"quote.out": 1}}

    def refused(peer, size, _folder):
        PlanRunner(peer, RUN, PAYING, work).run()
        store(peer, [Proposal("tool", RUN, "stray")] * size)

        def start(peer):
            runner = PlanRunner(peer, RUN, PAYING, work)
            return lambda number: (runner.advance(f"request-{number}"), runner.run())

        return start

    assert max(growth(refused, 50, tmp_path, counting).values()) <= BOUND


def test_a_plan_runner_passes_on_no_value_that_was_erased_after_it_was_read(peer):
    work = {"quote": lambda _: {"quote.out": 1}, "pay": lambda _: {"pay.out": 1}}
    runner = PlanRunner(peer, RUN, PAYING, work)
    runner.advance("first")
    peer.erase(runner.status().outcomes["quote"], ["quote.out"])
    with pytest.raises(fednode.errors.Erased):
        runner.advance("second")
