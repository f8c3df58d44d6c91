"""A no, and a yes that is not yet enough, wherever a graph can wait."""

import pytest

pytest.importorskip("langgraph")

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.langgraph import govern
from tests.support.graphs import (  # noqa: F401
    GO,
    RULES,
    THREAD,
    agent,
    answers,
    build,
    governed,
    scripted,
    sent,
    start,
    waiting,
    wire,
)
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811

AMOUNT = {"amount": 5000}
PLACES = ["tool", "node", "call in a node", "governed function", "router", "task"]


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    root = tmp_path_factory.mktemp("denials")
    with fednode.open(LocalFederation(root, [BANK])[BANK]) as bank:
        bank.set_policy(RULES.replace("|| approved'", "|| approved'\napprovals = 2"))
        yield bank


@pytest.fixture(params=PLACES)
def paused(request, bank, lineage, governed, start, wire, sent):
    """A graph that waits, and its refusal."""

    def send(amount):
        sent.append(amount)

    function, as_task = fednode.governed("tool", "wire")(send), task(name="wire")(send)
    given = AMOUNT
    match request.param:
        case "tool":
            graph, given = governed(agent([wire], ("wire", AMOUNT))), GO
        case "node":
            graph = governed(build("wire", wire=lambda state: send(state["amount"])))
        case "call in a node":
            graph = governed(build("a", a=lambda _: {"text": wire.invoke(AMOUNT)}))
        case "governed function":
            graph = governed(build("a", a=lambda _: function(5000)))
        case "router":
            routed = build("a").add_conditional_edges("a", lambda _: wire.invoke(AMOUNT) and [])
            graph = governed(routed)
        case "task":
            flow = entrypoint(InMemorySaver())(lambda _: as_task(5000).result())
            graph = govern(flow, bank, lineage=lineage)
    (refusal,) = waiting(start(graph, given, THREAD))
    return graph, refusal


def reason_after(start, graph, given):
    """What the model is told, or else the graph's caller."""
    try:
        ((_, reason),) = answers(start(graph, given, THREAD))
    except fednode.Refused as refused:
        return f"{refused.reason} {'It waits.' * refused.approvable}".strip()
    return reason


def refs(nodes):
    return [node.ref for node in nodes]


def test_a_denied_graph_goes_on_with_the_note(bank, lineage, start, sent, paused):
    graph, refusal = paused
    bank.approve(refusal, actor="risk")
    bank.deny(refusal, actor="cfo", note="Who?")
    assert reason_after(start, graph, None).endswith("Denied by cfo: Who?")
    assert (sent, refs(bank.query(lineage, kind="refusal"))) == ([], [refusal])


def test_declining_is_a_denial(bank, lineage, start, sent, paused):
    graph, refusal = paused
    assert reason_after(start, graph, Command(resume=False)).endswith("Denied by owner.")
    assert [one.parents for one in bank.query(lineage, kind="denial")] == [[refusal]]
    assert (sent, refs(bank.waiting(lineage))) == ([], [])


@pytest.mark.parametrize("by_id", [False, True])
def test_declining_stops_a_call_that_has_its_approvals(bank, lineage, start, sent, paused, by_id):
    graph, refusal = paused
    for actor in ("cfo", "risk"):
        bank.approve(refusal, actor=actor)
    (asked,) = graph.get_state(THREAD).interrupts
    no = Command(resume={asked.id: False} if by_id else False)
    assert reason_after(start, graph, no).endswith("Denied by owner.")
    assert [one.parents for one in bank.query(lineage, kind="denial")] == [[refusal]]
    assert sent == []


@pytest.mark.parametrize("place", ["node", "router", "task", "subgraph"])
def test_a_no_to_the_graphs_own_question_denies_nothing(
    bank, lineage, governed, start, wire, sent, place
):
    heard = []

    def ask(_):
        heard.append(interrupt("Hurry?"))

    def pay(_):
        wire.invoke(AMOUNT)
        return []

    match place:
        case "node":
            graph = governed(build("a", a=lambda state: ask(state) or pay(state) or None))
        case "router":
            graph = governed(build("a", a=ask).add_conditional_edges("a", pay))
        case "subgraph":
            inner = build("a", a=lambda state: ask(state) or pay(state) or None).compile()
            graph = build("b", b=govern(inner, bank, lineage=lineage)).compile(InMemorySaver())
        case "task":
            flow = entrypoint(InMemorySaver())(lambda _: ask(0) or task(pay)(0).result())
            graph = govern(flow, bank, lineage=lineage)
    start(graph, AMOUNT, THREAD)
    (refusal,) = waiting(start(graph, Command(resume=False), THREAD))
    for actor in ("cfo", "risk"):
        bank.approve(refusal, actor=actor)
    start(graph, None, THREAD)
    assert (sent, set(heard), refs(bank.query(lineage, kind="denial"))) == ([5000], {False}, [])


def test_a_graph_waits_on_one_refusal_for_both_approvals(bank, lineage, start, sent, paused):
    graph, refusal = paused
    bank.approve(refusal, actor="cfo")
    for given in (None, Command(resume=True)):
        assert waiting(start(graph, given, THREAD)) == [refusal]
    bank.approve(refusal, actor="risk")
    start(graph, None, THREAD)
    assert (sent, refs(bank.query(lineage, kind="refusal"))) == ([5000], [refusal])


def test_a_model_that_asks_again_starts_no_new_wait(bank, lineage, governed, start, wire, sent):
    model = scripted([("wire", AMOUNT)], [("wire", AMOUNT)], [("wire", {"amount": 6000})])
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([wire]))
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(START, "agent").add_edge("tools", "agent")
    graph = governed(builder.add_conditional_edges("agent", tools_condition))
    bank.deny(*waiting(start(graph, GO, THREAD)), actor="cfo", note="Who?")
    result = start(graph, None, THREAD)
    assert [text.endswith("Denied by cfo: Who?") for _, text in answers(result)] == [True, True]
    (other,) = bank.waiting(lineage)
    assert (waiting(result), other.fields["amount"], sent) == ([other.ref], 6000, [])
