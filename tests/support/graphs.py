"""Small LangGraph graphs, and what the log says of them."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.langgraph import govern
from tests.support.peers import BANK

RULES = """
[[rule]]
name = "closed"
when = 'node.name == "banned"'
require = 'false'
reason = "Not this one."

[[rule]]
name = "large-wires-need-a-person"
when = 'node.name in ["wire", "update_state"] && "amount" in fields'
require = 'fields.amount <= 1000 || approved'
reason = "A wire above 1,000 needs an approval."

[[rule]]
name = "no-pii-out"
when = 'node.name == "email"'
require = '!("pii" in labels)'
reason = "It carries personal data."
"""
THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    seen: Annotated[list, operator.add]
    amount: int
    customer: str
    text: str


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    root = tmp_path_factory.mktemp("graphs")
    with LocalFederation(root, [BANK]) as peers, fednode.open(peers[BANK]) as bank:
        bank.set_policy(RULES)
        yield bank


@pytest.fixture(params=["invoke", "ainvoke"])
def start(request):
    if request.param == "invoke":
        return lambda graph, *given, **more: graph.invoke(*given, **more)
    return lambda graph, *given, **more: asyncio.run(graph.ainvoke(*given, **more))


def says(name):
    return lambda state: {"seen": [name]}


def build(edges, options=None, **bodies):
    """From text such as "a>b a+b>c". A node that nothing leads to starts the graph."""
    pairs = [edge.split(">") for edge in edges.split()]
    names = dict.fromkeys(name for pair in pairs for side in pair for name in side.split("+"))
    builder = StateGraph(State)
    for name in filter(None, names):
        builder.add_node(name, bodies.get(name) or says(name), **(options or {}).get(name, {}))
        if not any(pair[1:] == [name] for pair in pairs):
            builder.add_edge(START, name)
    for source, target in (pair for pair in pairs if len(pair) == 2 and pair[0]):
        builder.add_edge(source.split("+") if "+" in source else source, target)
    return builder


def parents(peer, lineage):
    """Such as "d<b,c", for each step that ran to its end. A name's later runs get primes."""
    nodes = {node.ref: node for node in peer.query(lineage)}
    ended = {n.parents[0] for n in nodes.values() if n.kind == "outcome" and is_ok(n)}
    names, counts = {}, {}
    for node in nodes.values():
        if node.kind == "outcome":
            names[node.ref] = names[node.parents[0]]
            continue
        names[node.ref] = node.name + "'" * counts.get(node.name, 0)
        counts[node.name] = counts.get(node.name, 0) + (node.ref in ended)
    return {
        f"{names[ref]}<{','.join(sorted(names[parent] for parent in nodes[ref].parents))}"
        for ref in ended
    }


def is_ok(outcome):
    return outcome.record["status"] == "ok"


def named(peer, lineage, name, kind="tool"):
    return [node for node in peer.query(lineage, kind=kind) if node.name == name]


@pytest.fixture
def sent():
    return []


@pytest.fixture
def wire(sent):
    @tool
    def wire(amount: int, memo: str = "none") -> str:
        """Sends money."""
        sent.append(amount)
        return f"TX-{amount}"

    return wire


@pytest.fixture
def governed(bank, lineage):
    def compile_and_govern(builder, **options):
        return govern(
            builder.compile(checkpointer=InMemorySaver()), bank, lineage=lineage, **options
        )

    return compile_and_govern


def agent(tools, *calls, **options):
    """A model that asks for these calls at once, then their `ToolNode`."""
    asked = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]
    model = GenericFakeChatModel(messages=iter([AIMessage("", tool_calls=asked)]))
    builder = StateGraph(MessagesState)
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools, **options))
    return builder.add_edge(START, "agent").add_edge("agent", "tools")


GO = {"messages": [("user", "go")]}


def answers(result):
    return [(m.status, m.content) for m in result["messages"] if isinstance(m, ToolMessage)]


def waiting(result):
    return [one.value["refusal"] for one in result["__interrupt__"]]


class Scripted(BaseChatModel):
    """Gives its answers by how many it has given in the chat, so that it survives a restart."""

    script: list
    model: str = "scripted-1"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        own = {"script": str([one.tool_calls for one in self.script])}
        given = sum(one.additional_kwargs == own for one in messages)
        last = AIMessage(f"done: {messages[-1].content}")
        answer = self.script[given] if given < len(self.script) else last
        answer = answer.model_copy(update={"additional_kwargs": own}, deep=True)
        return ChatResult(generations=[ChatGeneration(message=answer)])


def scripted(*turns):
    """Each turn is a message, or a list of calls as (name, arguments)."""

    def message(number, calls):
        asked = [
            {"name": name, "args": args, "id": f"{name}-{number}-{at}"}
            for at, (name, args) in enumerate(calls)
        ]
        return AIMessage("", tool_calls=asked)

    return Scripted(
        script=[
            message(n, turn) if isinstance(turn, list) else turn for n, turn in enumerate(turns)
        ]
    )


@tool
def read() -> str:
    """Reads a customer's record."""
    return "Ada"


@pytest.fixture
def email(sent):
    @tool
    def email() -> str:
        """Sends mail."""
        sent.append("email")
        return "sent"

    return email


PII = {"read": ["pii"]}
