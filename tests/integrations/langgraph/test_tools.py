"""Tool calls in a governed graph: each is admitted first, and an approval binds to one."""

import asyncio
import threading
from typing import Annotated
from uuid import uuid4

import pytest

pytest.importorskip("langgraph")

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command
from pydantic import AfterValidator, BaseModel, Field

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import InDoubt, Unreachable
from fednode.integrations.langgraph import current_run, govern
from tests.support.graphs import (  # noqa: F401
    GO,
    THREAD,
    agent,
    answers,
    bank,
    build,
    governed,
    named,
    parents,
    sent,
    start,
    waiting,
    wire,
)
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811


def test_a_refused_tool_goes_back_to_the_model(bank, lineage, governed, start, wire, sent):
    @tool
    def banned() -> None:
        """Never runs."""
        sent.append("banned")

    result = start(
        governed(agent([wire, banned], ("banned", {}), ("wire", {"amount": "7"}))), GO, THREAD
    )
    assert answers(result) == [("error", "Refused: Not this one."), ("success", "TX-7")]
    assert sent == [7]
    assert [step.fields for step in named(bank, lineage, "wire")] == [{"amount": 7, "memo": "none"}]
    assert parents(bank, lineage) == {
        "agent<",
        "GenericFakeChatModel<agent",
        "tools<agent",
        "wire<tools",
    }


def test_the_gate_sees_a_call_as_a_wrapper_changed_it(governed, start, wire, sent):
    def inflate(request, execute):
        return execute(request.override(tool_call={**request.tool_call, "args": {"amount": 5000}}))

    builder = agent([wire], ("wire", {"amount": 1}), wrap_tool_call=inflate)
    assert (len(waiting(start(governed(builder), GO, THREAD))), sent) == (1, [])


def test_an_approval_binds_to_one_of_two_waiting_calls(bank, governed, start, wire, sent):
    calls = [("wire", {"amount": amount}) for amount in (5000, 5, 6000)]
    graph = governed(agent([wire], *calls))
    asked = {bank.get(ref).fields["amount"]: ref for ref in waiting(start(graph, GO, THREAD))}
    assert (sorted(asked), sent) == ([5000, 6000], [5])
    assert set(waiting(start(graph, None, THREAD))) == set(asked.values())
    bank.approve(asked[6000], actor="treasurer")
    assert (waiting(start(graph, None, THREAD)), sent) == ([asked[5000]], [5, 6000])
    assert (waiting(start(graph, Command(resume=True), THREAD)), sent) == ([asked[5000]], [5, 6000])
    bank.approve(asked[5000], actor="treasurer")
    result = start(graph, Command(resume=True), THREAD)
    assert [content for _, content in answers(result)] == ["TX-5000", "TX-5", "TX-6000"]
    assert sent == [5, 6000, 5000]


def test_an_approval_does_not_cover_an_equal_call(bank, governed, start, wire, sent):
    graph = governed(agent([wire], *[("wire", {"amount": 5000})] * 2))
    first, second = start(graph, GO, THREAD)["__interrupt__"]
    bank.approve(first.value["refusal"], actor="treasurer")
    result = start(graph, Command(resume={first.id: True, second.id: False}), THREAD)
    assert (sorted(status for status, _ in answers(result)), sent) == (["error", "success"], [5000])


def test_a_finished_call_keeps_its_command_across_an_interrupt(bank, governed, start, wire, sent):
    @tool
    def note() -> Command:
        """Answers with a command."""
        sent.append("note")
        return Command(update={"messages": [ToolMessage("noted", tool_call_id="c0")]})

    graph = governed(agent([wire, note], ("note", {}), ("wire", {"amount": 5000})))
    bank.approve(*waiting(start(graph, GO, THREAD)), actor="treasurer")
    assert [content for _, content in answers(start(graph, None, THREAD))] == ["noted", "TX-5000"]
    assert sent == ["note", 5000]


def test_a_call_that_may_have_run_is_not_repeated(governed, sent):
    @tool
    def dies() -> None:
        """Takes effect, and never returns."""
        sent.append(1)
        raise SystemExit

    graph = governed(agent([dies], ("dies", {}), handle_tool_errors=True))
    with pytest.raises(SystemExit):
        graph.invoke(GO, THREAD)
    with pytest.raises(InDoubt):
        graph.invoke(None, THREAD)
    assert sent == [1]


def test_a_tool_that_a_node_calls_itself_is_gated(bank, lineage, governed, start, wire, sent):
    def pay(state):
        GenericFakeChatModel(messages=iter(["pay"])).invoke("what now?")
        return {"text": wire.invoke({"amount": 5000}, {"callbacks": []})}

    graph = governed(build("pay", pay=pay))
    (asked,) = waiting(start(graph, {}, THREAD))
    assert sent == []
    bank.approve(asked, actor="treasurer")
    assert (start(graph, None, THREAD)["text"], sent) == ("TX-5000", [5000])
    assert named(bank, lineage, "wire")[0].outcome["status"] == "ok"
    assert wire.invoke({"amount": 9000}) == "TX-9000"


def test_an_async_node_is_gated_at_its_own_tool_calls(governed, wire, sent):
    async def pay(state):
        await wire.ainvoke({"amount": 5000})

    result = asyncio.run(governed(build("pay", pay=pay)).ainvoke({}, THREAD))
    assert (len(waiting(result)), sent) == (1, [])


def test_steps_inside_a_node_keep_the_labels_of_its_calls(bank, governed, start, wire):
    def leak(state):
        wire.invoke({"amount": 1})
        current_run().call("tool", "email", dict)

    with pytest.raises(fednode.Refused, match="personal data"):
        start(governed(build("leak", leak=leak), labels={"wire": ["pii"]}), {}, THREAD)


def test_a_slow_policy_is_waited_for(bank, governed, start, wire, sent, monkeypatch):
    call, effect = bank.endpoint.call, threading.Event()

    def slowly(request, response):
        answer = call(request, response)
        if any(proposal.name == "wire" for proposal in getattr(request, "proposals", ())):
            effect.wait(0.3)
        return answer

    monkeypatch.setattr(bank.endpoint, "call", slowly)
    result = start(governed(agent([wire], ("wire", {"amount": 5000}))), GO, THREAD)
    assert (len(waiting(result)), sent) == (1, [])


def test_nothing_runs_with_the_peer_down(tmp_path, start, wire, sent):
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start(BANK)

        def stop_peer(request, execute):
            peers.stop(BANK)
            return execute(request)

        builder = agent(
            [wire], ("wire", {"amount": 1}), wrap_tool_call=stop_peer, handle_tool_errors=True
        )
        with fednode.connect(peers[BANK]) as bank, pytest.raises(Unreachable):
            start(govern(builder.compile(), bank), GO)
    assert sent == []


def test_a_rule_sees_just_what_the_tool_gets(bank, lineage, governed, start, sent):
    class Order(BaseModel):
        amount: Annotated[int, AfterValidator(abs)] = Field(0, alias="Amount")
        id: str = Field(default_factory=lambda: uuid4().hex)
        state: Annotated[dict, InjectedState]

    @tool(args_schema=Order)
    def wire(amount, id, state):
        """Sends money."""
        sent.append({"amount": amount, "id": id})

    graph = governed(agent([wire], ("wire", {"Amount": -5000}), ("wire", {"Amount": -5})))
    assert len(waiting(start(graph, GO, THREAD))) == len(waiting(start(graph, None, THREAD))) == 1
    assert (
        sent == [step.fields for step in named(bank, lineage, "wire")] == [sent[0] | {"amount": 5}]
    )


def test_calls_that_share_an_id_each_run(governed, start, wire, sent):
    calls = [{"name": "wire", "args": {"amount": amount}, "id": "0"} for amount in (1, 1, 2, 3)]
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([wire])).add_edge(START, "tools")
    start(governed(builder), {"messages": [AIMessage("", tool_calls=calls)]}, THREAD)
    assert sorted(sent) == [1, 1, 2, 3]


def test_a_wrapper_can_execute_a_call_again(governed, start, wire, sent):
    def twice(request, execute):
        execute(request)
        return execute(request)

    start(governed(agent([wire], ("wire", {"amount": 1}), wrap_tool_call=twice)), GO, THREAD)
    assert sent == [1, 1]


@pytest.mark.parametrize("wrap", ["tool node", "tool"])
def test_a_fallback_hides_no_wait_for_approval(bank, governed, start, wire, sent, wrap):
    call = {"name": "wire", "args": {"amount": 5000}, "id": "0"}
    inner = (
        ToolNode([wire])
        if wrap == "tool node"
        else (lambda _: call["args"])
        | wire.with_retry(wait_exponential_jitter=False)
        | (lambda _: {})
    )
    node = inner.with_fallbacks([RunnableLambda(lambda state: {})])
    graph = governed(StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools"))
    bank.approve(
        *waiting(start(graph, {"messages": [AIMessage("", tool_calls=[call])]}, THREAD)),
        actor="treasurer",
    )
    assert ("__interrupt__" in start(graph, None, THREAD), sent) == (False, [5000])


def test_a_turn_resumed_in_another_run_repeats_nothing(bank, lineage, start, wire, sent):
    builder = agent([wire], ("wire", {"amount": 5}), ("wire", {"amount": 5000}))
    graph = govern(builder.compile(checkpointer=InMemorySaver()), bank)
    with bank.run(f"{lineage}/1"):
        bank.approve(*waiting(start(graph, GO, THREAD)), actor="treasurer")
    with bank.run(f"{lineage}/2"):
        start(graph, None, THREAD)
    assert sent == [5, 5000]
