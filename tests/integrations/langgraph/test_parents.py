"""Each step's parents are the tasks that really led to it."""

import subprocess
import sys

import pytest

pytest.importorskip("langgraph")

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.langgraph import govern, routes
from fednode.structure.topology.topology import Topology
from tests.support.graphs import THREAD, State, bank, build, named, parents, start  # noqa: F401
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401
from tests.test_docs import ROOT

# ruff: noqa: F811


def untaken():
    return build("a>d b").add_conditional_edges("b", lambda state: END, ["d", END])


def loop():
    def again(state):
        return "a" if state["seen"].count("e") < 2 else "f"

    return build("a>e >f").add_conditional_edges("e", again, ["a", "f"])


def jump_out():
    inner = build("i1", i1=lambda state: Command(graph=Command.PARENT, goto="z"))
    return build("sub x >z", sub=inner.compile())


SHAPES = {
    "diamond": (lambda: build("a>b a>c b>d c>d"), "a< b<a c<a d<b,c"),
    "lanes": (lambda: build("a>a2 b>b2"), "a< b< a2<a b2<b"),
    "barrier": (lambda: build("b>b2 a+b2>d"), "a< b< b2<b d<a,b2"),
    "fires twice": (lambda: build("b>b2 a>d b2>d"), "a< b< b2<b d<a d'<b2"),
    "deferred": (lambda: build("b>b2 a>d b2>d", {"d": {"defer": True}}), "a< b< b2<b d<a,b2"),
    "untaken": (untaken, "a< b< d<a"),
    "loop": (loop, "a< e<a a'<e e'<a' f<e'"),
    "goto": (lambda: build("a x >y", a=lambda state: Command(goto="y")), "a< x< y<a"),
    "subgraph": (
        lambda: build("a>sub sub>z", sub=build("i1>i2").compile()),
        "a< sub<a i1<sub i2<i1 z<sub",
    ),
    "jump out": (jump_out, "sub< x< i1<sub z<sub"),
}


@pytest.mark.parametrize("durability", [None, "sync", "async", "exit"])
@pytest.mark.parametrize("shape", SHAPES)
def test_parents_are_the_true_ones(bank, lineage, start, shape, durability):
    builder, expected = SHAPES[shape]
    compiled = builder().compile(checkpointer=durability and InMemorySaver())
    result = start(govern(compiled, bank, lineage=lineage), {}, THREAD, durability=durability)
    assert parents(bank, lineage) == set(expected.split())
    assert result == builder().compile().invoke({})


def test_each_send_follows_its_own_sender(bank, lineage, start):
    builder = build("p q >w w>r")
    builder.add_conditional_edges("p", lambda s: [Send("w", {"text": "p"})] * 2, ["w"])
    builder.add_conditional_edges("q", lambda s: [Send("w", {"text": "q"})], ["w"])
    start(govern(builder.compile(), bank, lineage=lineage), {})
    workers = named(bank, lineage, "w")
    senders = [(w.fields["text"], *(bank.get(ref).name for ref in w.parents)) for w in workers]
    assert sorted(senders) == [("p", "p"), ("p", "p"), ("q", "q")]
    assert set(named(bank, lineage, "r")[0].parents) == {w.outcome["ref"] for w in workers}


def test_a_subgraph_ends_in_its_last_steps(bank, lineage, start):
    inner = build("i1>i2 lane", i2=lambda state: {"text": interrupt("?")}).compile()
    compiled = build("sub>z", sub=inner).compile(checkpointer=InMemorySaver())
    for given in ({}, Command(resume="yes")):
        start(govern(compiled, bank, lineage=lineage), given, THREAD)
    outcome = bank.get(named(bank, lineage, "sub")[-1].outcome["ref"])
    assert {"i2", "lane"} <= {bank.get(ref).name for ref in outcome.parents}


def resume_in_this_process(folder, answer):
    builder = build("a>h a>b h+b>z", h=lambda state: {"text": interrupt("?")})
    with (
        fednode.open(f"{folder}/{BANK}") as bank,
        SqliteSaver.from_conn_string(f"{folder}/graph.db") as saver,
    ):
        graph = govern(builder.compile(checkpointer=saver), bank)
        return graph.invoke(Command(resume=answer) if answer else {}, THREAD)


def test_parents_survive_a_restart_in_an_interrupt(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        program = f"import {__name__} as t; t.resume_in_this_process({str(tmp_path)!r}, None)"
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
        assert resume_in_this_process(tmp_path, "yes")["text"] == "yes"
        with fednode.open(peers[BANK]) as bank:
            assert parents(bank, f"{BANK}/langgraph/t") == {"a<", "b<a", "h<a", "z<b,h"}
            attempts = named(bank, f"{BANK}/langgraph/t", "h")
            assert [attempt.outcome["status"] for attempt in attempts] == ["interrupted", "ok"]


def test_a_later_turn_and_a_replay_follow_their_own_past(bank, lineage):
    graph = govern(build("a>b").compile(checkpointer=InMemorySaver()), bank, lineage=lineage)
    graph.invoke({}, THREAD)
    before_b = next(state for state in graph.get_state_history(THREAD) if state.next == ("b",))
    graph.invoke({}, THREAD)
    graph.invoke(None, before_b.config)
    assert parents(bank, lineage) == {"a<", "b<a", "a'<b", "b'<a'", "b''<a"}


def test_a_graph_joins_the_enclosing_run(bank, lineage, start):
    graph = govern(build("a>b").compile(), bank, labels={"a": ["pii"]})
    with bank.run(lineage, actor="clerk") as run:
        run.call("tool", "before", dict)
        start(graph, {})
        run.call("tool", "after", dict)
    assert {"before<", "a<before", "b<a"} < parents(bank, lineage)
    assert named(bank, lineage, "after")[0].envelope.labels == [f"{BANK}:pii"]
    assert {node.actor for node in bank.query(lineage)} == {"clerk"}


def test_undeclared_routes_are_unknown():
    def jumps(state) -> Command:
        return Command(goto="a")

    builder = build("a>b a>j j>b a+b>c c>r", j=jumps).add_conditional_edges("r", lambda s: END)
    builder.add_conditional_edges("b", lambda state: END, ["c", END])
    found = routes(builder.compile())
    assert (found.unknown, found.barriers) == (["j", "r"], [(["a", "b"], "c")])
    assert Topology.parse(found.topology).parents["a"] == ("j", "r")
    assert found.topology["parentEdges"]["c"] == ["a", "b", "j", "r"]


def test_declared_routes_are_exact():
    inner = (
        StateGraph(State).add_node("i", lambda state: {}).add_edge(START, "i").add_edge("i", END)
    )
    found = routes(build("a>sub", sub=inner.compile()).add_edge("sub", END).compile())
    assert found.topology["parentEdges"] == {"a": [], "sub": ["a"], END: ["sub"]}
    assert (found.unknown, found.subgraphs["sub"].topology["nodes"]) == ([], ["i", END])
