"""Nothing in a governed graph runs before it is admitted."""

import asyncio
import threading
from io import StringIO
from typing import Annotated
from uuid import uuid4

import pytest

pytest.importorskip("langgraph")

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph._internal import _constants
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import AfterValidator, BaseModel, Field

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import InDoubt, Ungovernable, Unreachable
from fednode.integrations.langgraph import current_run, govern
from tests.support.graphs import THREAD, bank, build, named, parents, start  # noqa: F401
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401
from tests.test_docs import ROOT, follow

# ruff: noqa: F811

QUICKLY = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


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


def test_a_refused_node_never_runs_and_is_not_retried(bank, lineage, governed, start, sent):
    graph = governed(build("banned", {"banned": {"retry_policy": QUICKLY}}, banned=sent.append))
    with pytest.raises(fednode.Refused) as raised:
        start(graph, {}, THREAD)
    assert (sent, list(bank.query(lineage))) == ([], [raised.value.refusal])


def test_a_swallowed_refusal_is_on_record(bank, lineage, governed, start):
    options = {"banned": {"error_handler": lambda state: {"text": "handled"}}}
    assert start(governed(build("a>banned", options)), {}, THREAD)["text"] == "handled"
    *_, refusal, handler, _ = bank.query(lineage)
    assert (refusal.kind, handler.parents) == ("refusal", [refusal.ref])


def test_each_retry_is_admitted_anew(bank, lineage, governed, start, sent):
    @fednode.governed
    def flaky():
        sent.append(1)
        return 1 // (len(sent) - 1)

    builder = build("a", {"a": {"retry_policy": QUICKLY}}, a=lambda state: {"amount": flaky()})
    assert start(governed(builder), {}, THREAD)["amount"] == 1
    assert [step.outcome["status"] for step in named(bank, lineage, "a")] == ["failed", "ok"]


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


def test_resuming_for_an_approval_answers_no_other_question(bank, governed, start):
    graph = governed(build("wire", wire=lambda state: {"text": interrupt("sure?")}))
    bank.approve(*waiting(start(graph, {"amount": 5000}, THREAD)), actor="treasurer")
    (question,) = start(graph, Command(resume=True), THREAD)["__interrupt__"]
    assert question.value == "sure?"


def test_an_approval_does_not_survive_a_change_of_state(bank, governed, start, sent):
    graph = governed(build("wire", wire=lambda state: sent.append(state["customer"])))
    (asked,) = waiting(start(graph, {"amount": 5000, "customer": "Ada"}, THREAD))
    bank.approve(asked, actor="treasurer")
    again = waiting(start(graph, Command(resume=True, update={"customer": "Eve"}), THREAD))
    assert (asked in again, sent) == (False, [])
    with pytest.raises(fednode.Refused):
        start(graph, Command(resume=False), THREAD)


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


def test_update_state_is_admitted_and_followed(bank, lineage, governed):
    graph = governed(build("a>pay pay>z"))
    graph.invoke({}, THREAD, interrupt_before=["pay"])
    with pytest.raises(fednode.Refused):
        graph.update_state(THREAD, {"amount": 5000}, as_node="pay")
    with pytest.raises(fednode.Refused):
        asyncio.run(graph.aupdate_state(THREAD, {"amount": 5000}, as_node=START))
    assert "amount" not in graph.get_state(THREAD).values
    graph.update_state(THREAD, {"amount": 5}, as_node="pay")
    assert graph.invoke(None, THREAD) == {"seen": ["a", "z"], "amount": 5}
    (edit,) = named(bank, lineage, "update_state")
    assert edit.fields == {"amount": 5, "__as_node__": "pay"}
    assert named(bank, lineage, "z")[0].parents == [edit.ref]


@pytest.mark.parametrize("goto", ["b", Send("b", {})])
def test_a_command_as_input_is_admitted_and_followed(bank, lineage, governed, start, goto):
    graph = governed(build("a >b"))
    start(graph, {}, THREAD)
    with pytest.raises(fednode.Refused):
        start(graph, Command(update={"amount": 5000}), THREAD)
    assert start(graph, Command(goto=goto), THREAD) == {"seen": ["a", "b"]}
    assert named(bank, lineage, "b")[0].parents == [named(bank, lineage, "update_state")[0].ref]


@pytest.mark.parametrize("mode", ["values", "updates", "messages"])
def test_streams_are_as_before(bank, lineage, mode):
    def talk(state):
        return {"text": GenericFakeChatModel(messages=iter(["a b"])).invoke("hi").content}

    def shown(chunks):
        return [chunk[0].content if mode == "messages" else chunk for _, chunk in chunks]

    async def collect(chunks):
        return [chunk async for chunk in chunks]

    compiled = build("a>sub", sub=build("talk", talk=talk).compile()).compile()
    graph = govern(compiled, bank, lineage=lineage).with_config(tags=["kept"])
    options = {"stream_mode": mode, "subgraphs": True}
    expected = shown(compiled.stream({}, **options))
    assert list(bank.query(lineage)) == []
    assert shown(graph.stream({}, **options)) == expected != []
    assert shown(asyncio.run(collect(graph.astream({}, **options)))) == expected
    events = asyncio.run(collect(graph.astream_events({}, version="v2")))
    assert events[-1]["data"]["output"] == compiled.invoke({})
    assert len(named(bank, lineage, "talk")) == 3
    assert graph.get_graph(xray=True).edges == compiled.get_graph(xray=True).edges


def test_a_graph_called_by_a_node_must_be_governed_too(bank, lineage):
    inner = build("i").compile()
    with pytest.raises(Ungovernable, match="'outer' calls a graph"):
        govern(build("outer", outer=lambda state: inner.invoke({})).compile(), bank)
    inner = govern(inner, bank)
    outer = build("outer", outer=lambda state: inner.invoke({})).compile()
    govern(outer, bank, lineage=lineage).invoke({})
    assert parents(bank, lineage) == {"outer<", "i<outer"}


def test_what_has_no_gate_is_refused_at_once(bank, monkeypatch):
    cached = build("a", {"a": {"cache_policy": CachePolicy()}}).compile(cache=InMemoryCache())
    for graph in (cached, build("s", s=cached).compile(), entrypoint()(lambda x: x), build("a")):
        with pytest.raises(Ungovernable):
            govern(graph, bank)
    monkeypatch.delattr(_constants, "CONFIG_KEY_SEND")
    with pytest.raises(Ungovernable, match=r"has no .*CONFIG_KEY_SEND"):
        govern(build("a").compile(), bank)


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


def test_recording_consumes_no_file(bank):
    builder = build(
        "a>b", a=lambda s: {"text": [StringIO("x")]}, b=lambda s: {"text": s["text"][0].read()}
    )
    assert govern(builder.compile(), bank).invoke({})["text"] == "x"


def test_the_handler_of_a_timeout_keeps_the_labels(bank, lineage, governed):
    async def slow(state):
        await asyncio.Event().wait()

    options = {"slow": {"timeout": 0.5, "error_handler": lambda state: {}}}
    asyncio.run(
        governed(build("slow", options, slow=slow), labels={"slow": ["pii"]}).ainvoke({}, THREAD)
    )
    *_, last = bank.query(lineage)
    assert (last.name != "slow", last.envelope.labels) == (True, [f"{BANK}:pii"])


def test_no_edit_loses_a_label_or_goes_unrecorded(bank, lineage, governed, start):
    graph = governed(build("a >email"), labels={"a": ["pii"]})
    start(graph, {}, THREAD)
    with pytest.raises(fednode.Refused, match="personal data"):
        start(graph, Command(goto=Send("email", {})), THREAD)
    with pytest.raises(fednode.Refused):
        graph.update_state(THREAD, {"amount": 5000}, as_node="__input__")
    asyncio.run(graph.aupdate_state(THREAD, None, as_node="__end__"))
    assert named(bank, lineage, "update_state")[-1].fields == {"__as_node__": "__end__"}


def test_only_the_named_keys_are_recorded(bank, lineage, governed):
    graph = governed(build("a", a=lambda s: {"amount": 2, "text": "y"}), state_keys=["amount"])
    graph.invoke({"amount": 1, "text": "x"}, {"configurable": {"thread_id": "_not a/segment"}})
    assert [node.fields for node in bank.query(lineage)] == [{"amount": 1}, {"amount": 2}]


def test_the_docs_run_as_written(tmp_path):
    page = (ROOT / "docs/langgraph.md").read_text().partition("\n## ")[0]
    assert follow(page, tmp_path).startswith("verified")
