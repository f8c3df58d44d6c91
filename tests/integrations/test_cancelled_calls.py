"""Through each framework, a cancellation neither drops an outcome nor leaves a step in doubt."""

import asyncio

import pytest

pytest.importorskip("langgraph")
pytest.importorskip("agents")

from agents import Agent, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from mcp import Client
from mcp.server import MCPServer

from fednode.integrations import langgraph, mcp, openai_agents
from tests.support.cancelling import cancelled_in_commit, statuses
from tests.support.graphs import THREAD
from tests.support.peers import eventually
from tests.support.sites import embedded, lineage  # noqa: F401

# ruff: noqa: F811


def graph_of(node, name="work"):
    graph = StateGraph(MessagesState).add_node(name, node).add_edge(START, name)
    return graph.compile(checkpointer=InMemorySaver())


def in_langgraph(graph, bank, lineage, messages=()):
    governed = langgraph.govern(graph, bank, lineage=lineage, actor="agent")
    return governed.ainvoke({"messages": list(messages)}, THREAD)


def node(bank, lineage, pay):
    async def work(_state):
        await pay()

    return in_langgraph(graph_of(work, "pay"), bank, lineage)


def tool_node(bank, lineage, pay):
    asking = AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "0"}])
    return in_langgraph(graph_of(ToolNode([tool(pay)])), bank, lineage, [asking])


def tool_in_a_node(bank, lineage, pay):
    async def work(_state):
        await tool(pay).ainvoke({})

    return in_langgraph(graph_of(work), bank, lineage)


def model_in_a_node(bank, lineage, pay):
    class Model(FakeListChatModel):
        async def _agenerate(self, *args, **kwargs):
            await pay()
            return self._generate(*args)

    async def work(_state):
        await Model(name="pay", responses=["done"]).ainvoke("Pay?")

    return in_langgraph(graph_of(work), bank, lineage)


def functional(bank, lineage, pay):
    @entrypoint(checkpointer=InMemorySaver())
    async def flow(_input):
        return await task(name="pay")(pay)()

    return in_langgraph(flow, bank, lineage)


def agents_tool(bank, lineage, pay):
    model = ScriptedModel([[function_call("pay", {}, call_id="0")], [assistant_message("done")]])
    agent = Agent("payer", model=model, tools=[function_tool(pay)])
    return Runner.run(openai_agents.govern(agent, bank.run(lineage, actor="agent")), "Pay.")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    async def pay() -> str:
        """Pays."""
        paid.append(1)
        return "TX-1"

    return pay


@pytest.mark.parametrize(
    "way", [node, tool_node, tool_in_a_node, model_in_a_node, functional, agents_tool]
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_call(embedded, lineage, pay, paid, way, has_run):
    async def main():
        kind = "outcome" if has_run else "prompt" if way is model_in_a_node else "tool"
        await cancelled_in_commit(way(embedded.bank, lineage, pay), kind, "pay")

    asyncio.run(main())
    found = eventually(lambda: statuses(embedded.bank, lineage, "pay"), 10)
    assert (found, paid) == ((["ok"], [1]) if has_run else (["interrupted"], []))


@pytest.mark.parametrize("kind", ["tool", "outcome", "reply"])
def test_an_mcp_server_answers_the_call_again(embedded, lineage, pay, paid, kind):
    async def call():
        async with Client(server) as client:
            return await mcp.send_call(run, client, order)

    async def main():
        await cancelled_in_commit(call(), kind)
        assert len(list(bank.query(job, kind="reply"))) == (kind != "tool")
        await call()

    bank = embedded.bank
    server = mcp.govern(MCPServer("shop"), bank, actor="shop")
    server.tool()(pay)
    run = bank.run(lineage, actor="agent")
    order = run.delegate("pay", delegate="shop")
    job = bank.accept(order).lineage
    asyncio.run(main())
    assert (paid, statuses(bank, lineage)) == ([1], ["ok"])
