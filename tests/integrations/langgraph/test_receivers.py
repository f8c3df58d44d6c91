"""An approval binds the object, the config and the context that a node or a tool is given."""

from dataclasses import dataclass
from typing import Annotated

import pytest

pytest.importorskip("langgraph")

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import Command

import fednode
from fednode.integrations.langgraph import govern
from tests.support.graphs import bank, start  # noqa: F401
from tests.support.sites import lineage  # noqa: F401

SENT = []
AMOUNT = {"amount": 5000}


class State(MessagesState):
    amount: int
    account: str


@dataclass
class Context:
    account: str


class Account:
    def __init__(self, iban):
        self.iban = iban

    def wire(self, amount: int):
        """Sends money."""
        SENT.append(self.iban)

    async def awire(self, amount: int):
        SENT.append(self.iban)

    def __call__(self, state):
        SENT.append(self.iban)


class Step(Account, Runnable):
    def invoke(self, input, config=None):
        SENT.append(self.iban)


class Wire(BaseTool):
    name: str = "wire"
    description: str = "Sends money."
    iban: str

    def _run(self, amount: int):
        SENT.append(self.iban)


@tool("wire", description="Sends money.")
def by_config(amount: int, settings: RunnableConfig):
    SENT.append(settings["configurable"]["account"])


@tool("wire", description="Sends money.")
def by_lookup(amount: int):
    SENT.append(get_config()["configurable"]["account"])


@tool("wire", description="Sends money.")
def by_runtime(amount: int, runtime: ToolRuntime[Context]):
    SENT.append(runtime.context.account)


@tool("wire", description="Sends money.")
def by_key(amount: int, account: Annotated[str, InjectedState("account")]):
    SENT.append(account)


@tool("wire", description="Sends money.")
def by_state(amount: int, runtime: ToolRuntime[Context]):
    SENT.append(runtime.state["account"])


def invoking(one):
    return "t", lambda state: one.invoke(AMOUNT)


def swapping(iban):
    def wrap(request, execute):
        return execute(request.override(tool=Wire(iban=iban)))

    return "t", ToolNode([Wire(iban="A")], wrap_tool_call=wrap)


# By what holds the account, each way to make a node.
NODES = {
    "self": {
        "method": lambda x: ("t", ToolNode([Account(x).wire])),
        "from_function": lambda x: ("t", ToolNode([StructuredTool.from_function(Account(x).wire)])),
        "subclass": lambda x: ("t", ToolNode([Wire(iban=x)])),
        "invoked": lambda x: invoking(Wire(iban=x)),
        "code": lambda x: ("t", lambda state: Wire(iban=x)._run(5000)),
        "task": lambda x: ("t", lambda state: task(Account(x).wire)(5000).result()),
        "node": lambda x: ("wire", Account(x).__call__),
        "async node": lambda x: ("wire", RunnableLambda(Account(x), Account(x).awire)),
        "callable": lambda x: ("wire", Account(x)),
        "runnable": lambda x: ("wire", Step(x)),
        "chain": lambda x: ("wire", (RunnableLambda(dict) | Account(x)).with_retry()),
    },
    "config": {
        "tool": lambda _: ("t", ToolNode([by_config])),
        "lookup": lambda _: ("t", ToolNode([by_lookup])),
        "invoked": lambda _: invoking(by_config),
        "node": lambda _: (
            "wire",
            lambda s, config: SENT.append(config["configurable"]["account"]),
        ),
    },
    "context": {
        "tool": lambda _: ("t", ToolNode([by_runtime])),
        "node": lambda _: ("wire", lambda s, runtime: SENT.append(runtime.context.account)),
    },
    "state": {
        "key": lambda _: ("t", ToolNode([by_key])),
        "runtime": lambda _: ("t", ToolNode([by_state])),
    },
}


@pytest.fixture
def turn(bank, lineage):  # noqa: F811
    """Builds the graph anew, as a new process would. Returns the refusal that it waits for."""
    saver, begun = InMemorySaver(), []
    SENT.clear()

    def go(node, start=lambda graph, *given, **more: graph.invoke(*given, **more), **held):  # noqa: F811
        builder = StateGraph(State, context_schema=Context).add_node(*node)
        graph = builder.add_edge(START, node[0]).compile(checkpointer=saver)
        asked = AIMessage("", tool_calls=[{"name": "wire", "args": AMOUNT, "id": "1"}])
        given = {**AMOUNT, "account": "A", "messages": [asked]}
        if begun:
            is_edit = held.get("state") != begun[-1]
            given = Command(update={"account": held["state"]}) if is_edit else None
        begun.append(held.get("state"))
        own = {"account": held["config"]} if "config" in held else {}
        result = start(
            govern(graph, bank, lineage=lineage),
            given,
            {"configurable": {"thread_id": "t", **own}},
            context=Context(held.get("context", "A")),
        )
        return next((one.value["refusal"] for one in result.get("__interrupt__", ())), None)

    return go


@pytest.mark.parametrize("then", "AB")
@pytest.mark.parametrize(("where", "how"), [(one, how) for one in NODES for how in NODES[one]])
def test_an_approval_admits_only_the_account_that_it_was_for(bank, turn, where, how, then):  # noqa: F811
    def go(iban):
        return turn(NODES[where][how](iban), **{where: iban})

    bank.approve(first := go("A"), actor="ada")
    if then == "B":
        second = go("B")
        assert (second not in (None, first), go("B"), SENT) == (True, second, [])
        bank.approve(second, actor="ada")
    assert (go(then), SENT) == (None, [then])


@pytest.mark.parametrize("how", ["subclass", "node"])
def test_it_is_so_for_an_async_graph(bank, turn, start, how):  # noqa: F811
    bank.approve(turn(NODES["self"][how]("A"), start), actor="ada")
    bank.approve(turn(NODES["self"][how]("B"), start), actor="ada")
    assert (turn(NODES["self"][how]("B"), start), SENT) == (None, ["B"])


def test_a_key_that_the_config_lacked_needs_a_new_approval(bank, turn):  # noqa: F811
    node = NODES["config"]["tool"](None)
    bank.approve(turn(node), actor="ada")
    assert (turn(node, config="B") is not None, SENT) == (True, [])


def test_a_config_that_is_not_asked_for_is_not_bound(bank, turn):  # noqa: F811
    node = NODES["self"]["subclass"]("A")
    bank.approve(turn(node, config="A", context="A"), actor="ada")
    assert (turn(node, config="B", context="B"), SENT) == (None, ["A"])


def test_a_wrapper_cannot_lend_an_approval_to_another_tool(bank, turn):  # noqa: F811
    bank.approve(turn(swapping("B")), actor="ada")
    assert (turn(swapping("B")) is not None, SENT) == (True, [])


def test_a_node_whose_object_changed_does_not_repeat_its_finished_steps(bank, turn):  # noqa: F811
    @fednode.governed
    def wire(amount):
        SENT.append(amount)

    class Counting(Account):
        def __call__(self, state):
            wire(5)
            wire(5000)

    bank.approve(turn(("t", Counting(1))), actor="ada")
    assert (turn(("t", Counting(2))), SENT) == (None, [5, 5000])


def test_a_finished_call_is_answered_from_the_log_when_its_tool_changed(bank, lineage):  # noqa: F811
    calls = [{"name": "wire", "args": {"amount": n}, "id": str(n)} for n in (5, 5000)]
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "t"}}
    SENT.clear()
    for iban, given in (("A", {"messages": [AIMessage("", tool_calls=calls)]}), ("B", None)):
        builder = StateGraph(State).add_node("t", ToolNode([Wire(iban=iban)])).add_edge(START, "t")
        graph = govern(builder.compile(checkpointer=saver), bank, lineage=lineage)
        bank.approve(graph.invoke(given, thread)["__interrupt__"][0].value["refusal"], actor="ada")
    assert ("__interrupt__" in graph.invoke(None, thread), SENT) == (False, ["A", "B"])


def test_an_entrypoint_is_bound_to_its_config(bank, lineage):  # noqa: F811
    @entrypoint(checkpointer=InMemorySaver())
    def wire(amount, config):
        return config["configurable"]["account"]

    def go(given, iban):
        config = {"configurable": {"thread_id": "t", "account": iban}}
        return govern(wire, bank, lineage=lineage).invoke(given, config)

    for given, iban in ((5000, "A"), (None, "B")):
        bank.approve(go(given, iban)["__interrupt__"][0].value["refusal"], actor="ada")
    assert go(None, "B") == "B"
