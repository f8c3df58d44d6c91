"""Nothing in a governed graph runs before it is admitted."""

import asyncio
import gc
import weakref
from io import StringIO

import pytest

pytest.importorskip("langgraph")

from langchain_core.language_models import GenericFakeChatModel
from langgraph._internal import _constants
from langgraph.cache.memory import InMemoryCache
from langgraph.graph import START
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt

import fednode
from fednode.errors import Ungovernable
from fednode.integrations.langgraph import govern
from fednode.integrations.langgraph.recording.open_steps import RUNNING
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
from tests.test_agent_docs import first_peer
from tests.test_docs import ROOT, follow

# ruff: noqa: F811

QUICKLY = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


def test_a_refused_node_never_runs_and_is_not_retried(bank, lineage, governed, start, sent):
    graph = governed(build("banned", {"banned": {"retry_policy": QUICKLY}}, banned=sent.append))
    with pytest.raises(fednode.Refused) as raised:
        start(graph, {}, THREAD)
    assert (sent, list(bank.query(lineage))) == ([], [raised.value.refusal])


def test_a_step_and_its_input_are_freed_without_the_collector(governed):
    sites = []
    graph = governed(build("a", a=lambda state: sites.append(weakref.ref(RUNNING.get()))))
    gc.disable()
    try:
        graph.invoke({}, THREAD)
        assert [site() for site in sites] == [None]
    finally:
        gc.enable()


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


@pytest.mark.parametrize("form", ["plain", "hidden", "governed"])
def test_a_graph_called_by_a_node_is_governed_too(bank, lineage, start, form):
    inner = build("i").compile()
    inner = govern(inner, bank) if form == "governed" else inner
    hidden = [inner]
    call = (lambda s: hidden[0].invoke({})) if form == "hidden" else (lambda s: inner.invoke({}))
    start(govern(build("outer", outer=call).compile(), bank, lineage=lineage), {})
    assert parents(bank, lineage) == {"outer<", "i<outer"}


def test_what_has_no_gate_is_refused_at_once(bank, monkeypatch):
    cached = build("a", {"a": {"cache_policy": CachePolicy()}}).compile(cache=InMemoryCache())
    for graph in (cached, build("s", s=cached).compile(), build("a")):
        with pytest.raises(Ungovernable):
            govern(graph, bank)
    monkeypatch.delattr(_constants, "CONFIG_KEY_SEND")
    with pytest.raises(Ungovernable, match=r"has no .*CONFIG_KEY_SEND"):
        govern(build("a").compile(), bank)


def test_a_file_in_the_state_is_not_read_and_must_be_left_out(bank):
    builder = build(
        "a>b", a=lambda s: {"text": [StringIO("x")]}, b=lambda s: {"text": s["text"][0].read()}
    )
    with pytest.raises(fednode.FednodeError, match="'text' cannot be bound") as raised:
        govern(builder.compile(), bank).invoke({})
    assert "state_keys" in raised.value.remedy
    assert govern(builder.compile(), bank, state_keys=[]).invoke({})["text"] == "x"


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
    page = (ROOT / "docs/how-to/agents/langgraph.md").read_text().partition("\n## ")[0]
    assert follow(first_peer() + page, tmp_path).startswith("verified")


def test_the_docs_agent_is_refused_or_waits_for_the_command(tmp_path):
    page = (ROOT / "docs/how-to/agents/langgraph.md").read_text().partition("\n## Track")[2]
    page = page.partition("\n## ")[0]
    (refused := tmp_path / "refused").mkdir()
    assert f"```text\n{follow(first_peer() + page, refused)}```" in page

    # The other terminal: it runs the command that the prompt shows, and then presses Enter.
    person = "mkfifo enter; python mailer.py < enter | (exec 3> enter; read -r prompt; "
    person += 'sh -c "$(echo "$prompt" | cut -d\\` -f2)" >&2; echo >&3; cat)'
    page = page.replace("in labels)'", "in labels) || approved'")
    page = page.replace("python mailer.py", person)
    assert follow(first_peer() + page, tmp_path).endswith("sent\n")
