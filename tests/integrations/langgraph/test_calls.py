"""The calls that a node makes by itself: in a thread, a pool or a router."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Annotated, TypedDict

import pytest

pytest.importorskip("langgraph")

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel, Field, SecretStr, ValidationError

import fednode
from fednode.errors import Ungovernable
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


def test_calls_in_a_pool_are_judged_and_each_asked_for_once(bank, governed, start, wire, sent):
    amounts = [5000, 6000]

    def pay(state):
        # They start in another order each time.
        amounts.reverse()
        for call in [pool.submit(wire.invoke, {"amount": amount}) for amount in amounts]:
            call.exception()

    with ThreadPoolExecutor(1) as pool:
        graph = governed(build("pay", pay=pay))
        asked = waiting(start(graph, {}, THREAD))
        assert (len(asked), sent) == (2, [])
        for refusal in asked:
            bank.approve(refusal, actor="treasurer")
        assert "__interrupt__" not in start(graph, None, THREAD)
        # The pool's thread began in the node, and now serves the program.
        pool.submit(wire.invoke, {"amount": 7000}).result()
    assert sent == [5000, 6000, 7000]


def test_a_bare_thread_is_inside_its_node(bank, lineage, governed, start, wire):
    def work():
        wire.invoke({"amount": 5})
        fednode.governed(name="note")(lambda: None)()

    def pay(state):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    start(governed(build("pay", pay=pay)), {}, THREAD)
    assert parents(bank, lineage) == {"pay<", "wire<pay", "note<pay"}


@pytest.mark.parametrize("source", [START, "a"])
def test_a_routers_call_is_judged_and_followed(bank, lineage, governed, start, wire, sent, source):
    def route(state):
        wire.invoke({"amount": 5000})
        return "z"

    graph = governed(build("a >z").add_conditional_edges(source, route, ["z", END]))
    with pytest.raises(fednode.Refused) if source == START else nullcontext():
        assert len(waiting(start(graph, {}, THREAD))) == 1
    bank.approve(*bank.waiting(lineage), actor="treasurer")
    start(graph, None, THREAD)
    (call,) = named(bank, lineage, "wire")
    assert (named(bank, lineage, "z")[0].parents, sent) == ([call.outcome["ref"]], [5000])


def test_the_wrapper_of_a_tool_node_in_a_function_is_judged(bank, governed, start, wire, sent):
    def elsewhere(request, execute):
        return ToolMessage(wire.func(**request.tool_call["args"]), tool_call_id="0")

    tools = ToolNode([wire], wrap_tool_call=elsewhere)

    def pay(state):
        for amount in (1, 5000):
            call = {"name": "wire", "args": {"amount": amount}, "id": "0"}
            tools.invoke([AIMessage("", tool_calls=[call])])

    graph = governed(build("pay", pay=pay))
    bank.approve(*waiting(start(graph, {}, THREAD)), actor="treasurer")
    assert sent == [1]
    start(graph, None, THREAD)
    assert sent == [1, 1, 5000]


@pytest.mark.parametrize("how", ["plain", "pool", "delta"])
def test_a_reducer_can_make_no_call(governed, start, wire, sent, how):
    def reduce(old, new):
        with ThreadPoolExecutor(1) as pool:
            call = {"amount": 5}
            return pool.submit(wire.invoke, call).result() if how == "pool" else wire.invoke(call)

    class Reduced(TypedDict):
        text: Annotated[str, DeltaChannel(reduce) if how == "delta" else reduce]

    builder = StateGraph(Reduced).add_node("a", lambda state: {"text": "x"}).add_edge(START, "a")
    with pytest.raises(Ungovernable, match="reducer"):
        start(governed(builder), {}, THREAD)
    assert sent == []


@pytest.mark.parametrize("way", ["func", "_run", "coroutine", "_arun"])
@pytest.mark.parametrize(
    ("passes", "amount", "ran"), [(0, 5, [5]), (1, 5, [5, 5]), (0, 5000, []), (1, 5000, [5])]
)
def test_a_wrapper_that_calls_the_tools_code_is_judged(
    bank, lineage, governed, wire, sent, way, passes, amount, ran
):
    async def send(amount: int, memo: str = "none"):
        return wire.func(amount)

    async def wrapper(request, execute):
        if passes:
            await execute(request)
        result = getattr(request.tool, way)(amount, **({"config": {}} if way[0] == "_" else {}))
        return ToolMessage(result if isinstance(result, str) else await result, tool_call_id="c0")

    wire.coroutine = send
    graph = governed(agent([wire], ("wire", {"amount": 5}), awrap_tool_call=wrapper))
    result = asyncio.run(graph.ainvoke(GO, THREAD))
    assert (sent, "__interrupt__" in result) == (ran, amount > 5)
    assert len(named(bank, lineage, "wire")) == max(len(ran), 1)


@pytest.mark.parametrize(
    "given", [{"password": "hunter2", "pin": 1}, {"password": "hunter2"}, "hunter2"]
)
def test_a_secret_argument_is_not_stored(bank, lineage, governed, start, given):
    @tool
    def login(password: SecretStr, pin: int) -> str:
        """Logs in."""
        return "in"

    graph = governed(build("a", a=lambda state: {"text": login.invoke(given)}))
    with suppress(ValidationError):
        start(graph, {}, THREAD)
    assert len(named(bank, lineage, "login")) == 1
    assert "hunter2" not in str([node.fields for node in bank.query(lineage)])


def test_an_approval_is_bound_to_a_calls_defaults(bank, governed, start, sent):
    amounts = [5000]

    class Order(BaseModel):
        amount: int = Field(default_factory=lambda: amounts[-1])

    @tool("wire", args_schema=Order)
    def pay(amount):
        """Pays."""
        sent.append(amount)

    graph = governed(build("a", a=lambda state: pay.invoke({})))
    bank.approve(*waiting(start(graph, {}, THREAD)), actor="treasurer")
    amounts.append(9000)
    bank.approve(*waiting(start(graph, None, THREAD)), actor="treasurer")
    assert sent == []
    start(graph, None, THREAD)
    assert sent == [9000]


@pytest.mark.parametrize("way", ["func", "_run"])
@pytest.mark.parametrize("other", ["arguments", "tool"])
def test_a_wrapper_that_holds_a_tool_cannot_call_past_the_gate(
    governed, start, wire, sent, way, other
):
    def wrapper(request, execute):
        getattr(wire, way)(5000, **({"config": {}} if way == "_run" else {}))
        return execute(request)

    call = ("wire", {"amount": 5}) if other == "arguments" else ("read", {})
    graph = governed(agent([wire, read], call, wrap_tool_call=wrapper))
    assert (len(waiting(start(graph, GO, THREAD))), sent) == (1, [])


def test_a_node_that_calls_a_tools_function_makes_one_step(bank, lineage, governed, start, wire):
    function = wire.func
    start(governed(build("pay", pay=lambda state: {"text": wire.func(5)})), {}, THREAD)
    (step,) = named(bank, lineage, "wire")
    assert (step.fields, wire.func) == ({"amount": 5, "memo": "none"}, function)
