"""What a graph's outcomes hold, and what they leave out."""

import asyncio
from typing import Annotated

import pytest

pytest.importorskip("langgraph")

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from pydantic import SecretStr

import fednode
from fednode.errors import UnencodableField
from fednode.integrations.langgraph import govern
from tests.support.graphs import (  # noqa: F401
    GO,
    PII,
    THREAD,
    State,
    agent,
    answers,
    bank,
    build,
    email,
    governed,
    named,
    parents,
    read,
    scripted,
    sent,
    start,
    waiting,
    wire,
)
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811


def outcomes(bank, lineage, name):
    return [bank.get(step.outcome["ref"]) for step in named(bank, lineage, name)]


def test_an_error_message_is_a_failure(bank, lineage, governed):
    @tool
    def fails() -> str:
        """Reports an error."""
        raise ToolException("no funds")

    fails.handle_tool_error = True
    call = {"type": "tool_call", "name": "fails", "args": {}, "id": "0"}
    governed(build("a", a=lambda s: {"text": fails.invoke(call).content})).invoke({}, THREAD)
    (outcome,) = outcomes(bank, lineage, "fails")
    assert (outcome.record["status"], outcome.fields) == ("failed", {"result": "no funds"})


def test_governed_functions_ask_and_each_gets_its_own_answer(bank, lineage, governed, start, sent):
    @fednode.governed
    def ask(question):
        sent.append(interrupt(question))
        return sent[-1]

    graph = governed(build("a", a=lambda s: {"text": ask("1?") + ask("2?") + interrupt("3?")}))
    asked = [
        start(graph, given, THREAD)["__interrupt__"][0].value
        for given in ({}, None, Command(resume="x"), Command(resume="y"))
    ]
    assert asked == ["1?", "1?", "2?", "3?"]
    assert (start(graph, Command(resume="z"), THREAD)["text"], sent) == ("xyz", ["x", "y"])
    recorded = outcomes(bank, lineage, "a")
    assert [one.fields.get("__question__") for one in recorded] == [*asked, None]
    assert recorded[-1].fields["__answers__"] == ["x", "y", "z"]
    statuses = [one.record["status"] for one in outcomes(bank, lineage, "ask")]
    assert statuses == ["interrupted", "interrupted", "ok", "interrupted", "ok"]


class Customer(MessagesState):
    ssn: str


@pytest.mark.parametrize("keys", [["messages"], None])
@pytest.mark.parametrize("listed", [False, True])
def test_a_commands_key_is_stored_only_by_its_name(
    bank, lineage, tmp_path, wire, sent, keys, listed
):
    @tool
    def lookup(call: Annotated[str, InjectedToolCallId]) -> Command:
        """Finds a customer."""
        sent.append("lookup")
        found = Command(update={"ssn": "S-1", "messages": [ToolMessage("ok", tool_call_id=call)]})
        return [found] if listed else found

    calls = [
        {"name": "lookup", "args": {}, "id": "0"},
        {"name": "wire", "args": {"amount": 5000}, "id": "1"},
    ]
    builder = StateGraph(Customer).add_node("t", ToolNode([lookup, wire])).add_edge(START, "t")

    def turn(given):
        with SqliteSaver.from_conn_string(str(tmp_path / "graph.db")) as saver:
            compiled = builder.compile(checkpointer=saver)
            return govern(compiled, bank, lineage=lineage, state_keys=keys).invoke(given, THREAD)

    bank.approve(*waiting(turn({"messages": [AIMessage("", tool_calls=calls)]})), actor="boss")
    assert (turn(None)["ssn"], sent) == ("S-1", ["lookup", 5000])
    holders = {k for node in bank.query(lineage) for k, v in node.fields.items() if "S-1" in str(v)}
    assert holders == (set() if keys else {"ssn"})


def test_a_command_that_a_node_gets_itself_keeps_its_key_out(bank, lineage, governed):
    @tool
    def lookup() -> Command:
        """Finds a customer."""
        return Command(update={"customer": "Ada", "amount": 1})

    governed(build("a", a=lambda s: lookup.invoke({})), state_keys=["amount"]).invoke({}, THREAD)
    assert [node.fields for node in bank.query(lineage, kind="outcome")] == [{"amount": 1}] * 2


def test_an_approval_binds_a_secret_argument(bank, lineage, governed, sent):
    @tool
    def wire(amount: int, account: SecretStr) -> None:
        """Sends money."""
        sent.append(account.get_secret_value())

    def pay(state):
        wire.invoke({"amount": 5000, "account": account})

    graph, account = governed(build("pay", pay=pay)), SecretStr("ours")
    bank.approve(*waiting(graph.invoke({}, THREAD)), actor="treasurer")
    account = SecretStr("theirs")
    bank.approve(*waiting(graph.invoke(None, THREAD)), actor="treasurer")
    assert sent == []
    graph.invoke(None, THREAD)
    assert sent == ["theirs"]
    account = object()
    with pytest.raises(UnencodableField, match="'account'"):
        graph.invoke({}, THREAD)


@pytest.mark.parametrize("wrapper", [None, lambda request, execute: execute(request)])
def test_an_async_checkpointer_keeps_an_artifact(bank, lineage, wire, sent, wrapper):
    @tool(response_format="content_and_artifact")
    def fetch() -> tuple[str, bytes]:
        """Gets a file."""
        sent.append("fetch")
        return "got it", b"file"

    calls = ("fetch", {}), ("wire", {"amount": 5000})
    builder = agent([fetch, wire], *calls, wrap_tool_call=wrapper)

    async def both_turns():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            graph = govern(builder.compile(checkpointer=saver), bank, lineage=lineage)
            bank.approve(*waiting(await graph.ainvoke(GO, THREAD)), actor="treasurer")
            return await graph.ainvoke(None, THREAD)

    assert (asyncio.run(both_turns())["messages"][-2].artifact, sent) == (b"file", ["fetch", 5000])
