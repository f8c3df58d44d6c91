"""An entrypoint and each of its tasks is a step, admitted before it runs."""

import asyncio
import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from langchain_core.tools import tool

from fednode.sdk.run.results.restoring import result_of

pytest.importorskip("langgraph")

from langchain_core.runnables import RunnableConfig
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.types import CachePolicy, Command, RetryPolicy, StreamWriter, interrupt
from pydantic import SecretStr

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import InDoubt, UnencodableField, Ungovernable
from fednode.integrations.langgraph import govern
from tests.support.graphs import (  # noqa: F401
    GO,
    RULES,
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


@task
def read(customer="ann"):
    return customer.title()


@task
def email(text):
    return "sent"


@pytest.fixture
def pay(sent):
    @task(name="wire", retry_policy=QUICKLY)
    def pay(amount, memo="none"):
        sent.append(amount)
        return f"TX-{amount}"

    return pay


@pytest.fixture
def flow(bank, lineage):
    def make(function, saver=None, retry_policy=None, **options):
        function.__name__ = "main"
        graph = entrypoint(saver or InMemorySaver(), retry_policy=retry_policy)(function)
        return govern(graph, bank, **{"lineage": lineage, **options})

    return make


def outcomes(bank, lineage, name):
    return [(n.record["status"], n.fields) for n in named(bank, lineage, name, "outcome")]


def statuses(bank, lineage, name):
    return [status for status, _ in outcomes(bank, lineage, name)]


def test_arguments_are_fields_and_results_are_outcomes(bank, lineage, flow, start, pay):
    graph = flow(lambda order: pay(order["amount"], memo=read().result()).result())
    assert start(graph, {"amount": 5}, THREAD) == "TX-5"
    assert {step.name: step.fields for step in bank.query(lineage, kind="tool")} == {
        "main": {"order": {"amount": 5}},
        "read": {"customer": "ann"},
        "wire": {"amount": 5, "memo": "Ann"},
    }
    assert parents(bank, lineage) == {"main<", "read<main", "wire<read"}
    for name in ("main", "wire"):
        assert outcomes(bank, lineage, name) == [("ok", {"result": "TX-5"})]


def test_a_tuple_that_a_checkpoint_makes_a_list_asks_only_once_more(bank, flow, sent):
    @task(name="wire")
    def pay(amount, to):
        sent.append(to)

    graph = flow(lambda order: pay(5000, order["to"]).result())
    asked, given = [], {"to": ("ann", "bob")}
    while len(asked) < 4 and (paused := graph.invoke(given, THREAD)):
        (one,), given = paused["__interrupt__"], None
        asked.append(one.value.get("types"))
        bank.approve(one.value["refusal"], actor="treasurer")
    assert asked == [{"to": [{"class": "tuple", "stdlib": True}]}, None]
    assert sent == [["ann", "bob"]]


def test_injected_arguments_are_no_fields(bank, lineage, flow):
    @task
    def note(text, /, config: RunnableConfig, writer: StreamWriter, **more):
        writer(text)

    def main(text, config: RunnableConfig):
        note(text, to="a").result()
        note(text, config=config, text="other").result()

    assert list(flow(main).stream("hi", THREAD, stream_mode="custom")) == ["hi", "hi"]
    assert [step.fields for step in named(bank, lineage, "note")] == [
        {"text": "hi", "to": "a"},
        {"text": "hi", "more": {"text": "other"}},
    ]


def test_parallel_and_nested_tasks_have_their_true_parents(bank, lineage, flow, start):
    began, both = threading.Event(), threading.Barrier(2, timeout=30)

    @task
    def left():
        began.set()
        both.wait()
        return read().result()

    @task
    def right():
        both.wait()

    def main(_):
        first = left()
        assert began.wait(30)
        right().result()
        return email(first.result()).result()

    assert start(flow(main), 0, THREAD) == "sent"
    expected = {"main<", "left<main", "right<main", "read<left", "email<left,right"}
    assert parents(bank, lineage) == expected


def test_a_refused_task_never_runs_and_is_not_retried(bank, lineage, flow, start, sent):
    banned = task(name="banned", retry_policy=QUICKLY)(lambda: sent.append(1))
    with pytest.raises(fednode.Refused):
        start(flow(lambda _: banned().result(), retry_policy=QUICKLY), 0, THREAD)
    assert (sent, len(named(bank, lineage, "banned", "refusal"))) == ([], 1)
    assert statuses(bank, lineage, "main") == ["failed"]


def test_a_refused_entrypoint_never_runs(bank, start, sent):
    @entrypoint()
    def banned(given):
        sent.append(given)

    with pytest.raises(fednode.Refused):
        start(govern(banned, bank), 1)
    assert sent == []


def test_each_retry_is_a_step(bank, lineage, flow, start, sent):
    @task(retry_policy=QUICKLY)
    def flaky():
        sent.append(1)
        return 1 / (len(sent) - 1)

    assert start(flow(lambda _: flaky().result()), 0, THREAD) == 1
    assert statuses(bank, lineage, "flaky") == ["failed", "ok"]


def test_a_task_that_timed_out_is_retried(bank, lineage, flow, sent):
    @task(retry_policy=QUICKLY._replace(max_attempts=20), timeout=0.5)
    async def slow():
        sent.append(1)
        if len(sent) == 1:
            await asyncio.Event().wait()
        return "done"

    async def main(_):
        return await slow()

    assert asyncio.run(flow(main).ainvoke(0, THREAD)) == "done"
    assert statuses(bank, lineage, "slow") == ["ok"]


def test_parallel_tasks_that_wait_are_each_asked_for_once(bank, lineage, flow, start, pay, sent):
    graph = flow(lambda amounts: [one.result() for one in [pay(each) for each in amounts]])
    first, second = waiting(start(graph, [2000, 3000, 5], THREAD))
    bank.approve(second, actor="treasurer")
    assert (waiting(start(graph, None, THREAD)), sent) == ([first], [5, 3000])
    bank.approve(first, actor="treasurer")
    assert start(graph, Command(resume=True), THREAD) == ["TX-2000", "TX-3000", "TX-5"]
    assert (sent, len(named(bank, lineage, "wire", "refusal"))) == ([5, 3000, 2000], 2)


def test_an_approval_binds_a_secret(bank, lineage, flow, pay, sent):
    accounts = ["first", "second"]
    graph = flow(lambda _: pay(2000, SecretStr(accounts.pop(0))).result())
    (refusal,) = waiting(graph.invoke(0, THREAD))
    bank.approve(refusal, actor="treasurer")
    (another,) = waiting(graph.invoke(None, THREAD))
    assert (another != refusal, sent) == (True, [])
    assert "first" not in str(bank.get(refusal).fields)


def test_an_argument_that_cannot_be_bound_is_named(flow, pay, sent):
    with pytest.raises(UnencodableField, match="memo"):
        flow(lambda _: pay(5, object()).result()).invoke(0, THREAD)
    assert sent == []


def test_async_tasks_wait_and_resume(bank, flow, sent):
    @task
    async def wire(amount):
        sent.append(amount)
        return amount

    @task
    async def batch(amounts):
        return await asyncio.gather(*map(wire, amounts))

    async def main(amounts):
        return await batch(amounts)

    graph = flow(main)
    for refusal in waiting(asyncio.run(graph.ainvoke([2000, 5, 3000], THREAD))):
        bank.approve(refusal, actor="treasurer")
    assert sent == [5]
    assert asyncio.run(graph.ainvoke(None, THREAD)) == [2000, 5, 3000]
    assert sorted(sent) == [5, 2000, 3000]


def test_a_task_that_is_given_up_is_not_asked_for_again(flow, start, pay, sent):
    def main(amount):
        try:
            return pay(amount).result()
        except fednode.Refused:
            return interrupt("What now?")

    graph = flow(main)
    start(graph, 2000, THREAD)
    (asked,) = start(graph, Command(resume=False), THREAD)["__interrupt__"]
    assert asked.value == "What now?"
    assert (start(graph, Command(resume="stop"), THREAD), sent) == ("stop", [])


def test_giving_up_raises_through_the_callers(flow, start, pay):
    outer = task(name="outer")(lambda: pay(2000).result())
    graph = flow(lambda _: outer().result())
    start(graph, 0, THREAD)
    with pytest.raises(fednode.Refused):
        start(graph, Command(resume=False), THREAD)


def test_a_resumed_entrypoint_repeats_no_task(bank, lineage, flow, start, pay, sent):
    graph = flow(lambda _: [pay(5).result(), email(interrupt("Text?")).result()])
    start(graph, 0, THREAD)
    assert (start(graph, Command(resume="hi"), THREAD), sent) == (["TX-5", "sent"], [5])
    assert "email<wire" in parents(bank, lineage)


def test_a_label_reaches_a_task_that_is_resumed_in_another_run(bank, lineage, flow, start):
    def main(_):
        customer = read().result()
        interrupt("Send?")
        return email(customer).result()

    graph = flow(main, lineage=None, labels={"read": ["pii"]})
    with bank.run(f"{lineage}/one"):
        start(graph, 0, THREAD)
    with bank.run(f"{lineage}/two"), pytest.raises(fednode.Refused, match="personal"):
        start(graph, Command(resume=True), THREAD)


def test_previous_is_a_field_and_keeps_its_labels(bank, lineage, flow, start):
    def main(text, *, previous):
        if previous:
            return email(previous).result()
        return entrypoint.final(value="read", save=read().result())

    graph = flow(main, lineage=None, labels={"read": ["pii"]})
    with bank.run(f"{lineage}/one"):
        assert start(graph, "a", THREAD) == "read"
    with bank.run(f"{lineage}/two"), pytest.raises(fednode.Refused, match="personal"):
        start(graph, "b", THREAD)
    assert named(bank, lineage, "main")[1].fields == {"text": "b", "previous": "Ann"}
    assert outcomes(bank, lineage, "main")[0] == ("ok", {"value": "read", "save": "Ann"})


def test_a_task_in_a_node_is_a_step(bank, lineage, governed, start, pay, sent):
    graph = governed(build("a>b", a=lambda state: {"text": pay(2000).result()}))
    (refusal,) = waiting(start(graph, {}, THREAD))
    bank.approve(refusal, actor="treasurer")
    assert (start(graph, None, THREAD)["text"], sent) == ("TX-2000", [2000])
    assert parents(bank, lineage) == {"a<", "wire<a,approve", "b<a"}


def test_an_entrypoint_as_a_node_is_governed_with_its_graph(bank, lineage, governed, start):
    @entrypoint()
    def main(state):
        return {"text": read().result()}

    assert start(governed(build("a", a=main)), {}, THREAD)["text"] == "Ann"
    assert parents(bank, lineage) == {"a<", "main<a", "read<main"}


def test_graphs_and_tools_in_a_task_are_steps(bank, lineage, flow, start, wire, sent):
    inner = govern(build("i").compile(), bank)

    @task
    def work():
        inner.invoke({})
        return wire.invoke({"amount": 2000})

    graph = flow(lambda _: work().result())
    (refusal,) = waiting(start(graph, 0, THREAD))
    bank.approve(refusal, actor="treasurer")
    assert (start(graph, None, THREAD), sent) == ("TX-2000", [2000])
    assert parents(bank, lineage) >= {"i<work", "wire<approve,i"}


def test_a_graph_that_a_task_calls_is_governed_by_it(flow, start, sent):
    inner = build("banned", banned=sent.append).compile()
    work = task(name="work")(lambda: inner.invoke({}))
    with pytest.raises(fednode.Refused):
        start(flow(lambda _: work().result()), 0, THREAD)
    assert sent == []


def test_a_task_in_a_tool_waits_for_its_approval(bank, governed, start, pay, sent):
    @tool
    def settle() -> str:
        """Pays the bill."""
        return pay(2000).result()

    graph = governed(agent([settle], ("settle", {})))
    (refusal,) = waiting(start(graph, GO, THREAD))
    bank.approve(refusal, actor="treasurer")
    assert (answers(start(graph, None, THREAD)), sent) == ([("success", "TX-2000")], [2000])


def test_a_question_in_a_task_is_recorded_and_repeats_no_step(bank, lineage, flow, start, sent):
    @fednode.governed
    def book():
        sent.append(1)

    @task
    def ask():
        book()
        return interrupt("Sure?")

    graph = flow(lambda _: ask().result())
    start(graph, 0, THREAD)
    assert (start(graph, Command(resume="yes"), THREAD), sent) == ("yes", [1])
    assert result_of(named(bank, lineage, "ask", "outcome")[-1]) == "yes"
    (_, paused), (_, ended) = outcomes(bank, lineage, "ask")
    assert (paused["__question__"], ended["__answers__"]) == ("Sure?", ["yes"])


def test_an_answered_task_keeps_the_types_of_its_result(bank, lineage, flow):
    ask = task(name="ask")(lambda: Decimal(interrupt("How much?")))
    graph = flow(lambda _: ask().result())
    graph.invoke(0, THREAD)
    graph.invoke(Command(resume="9.50"), THREAD)
    outcome = named(bank, lineage, "ask", "outcome")[-1]
    assert (result_of(outcome), outcome.fields["__answers__"]) == (Decimal("9.50"), ["9.50"])


def test_a_label_must_name_a_task(flow):
    with pytest.raises(Ungovernable, match="raed"):
        flow(lambda _: read().result(), labels={"raed": ["pii"]})


def test_streams_are_those_of_the_ungoverned_entrypoint(bank):
    @entrypoint()
    def main(name):
        return email(read(name).result()).result()

    async def collect(graph, mode):
        return [chunk async for chunk in graph.astream("bo", stream_mode=mode)]

    graph = govern(main, bank).with_config(tags=["a"])
    for mode in ("updates", "values"):
        expected = list(main.stream("bo", stream_mode=mode))
        assert list(graph.stream("bo", stream_mode=mode)) == expected != []
        assert asyncio.run(collect(graph, mode)) == expected


def test_an_edit_of_previous_is_a_step(bank, lineage, flow):
    graph = flow(lambda _, previous: previous)
    graph.invoke(0, THREAD)
    graph.update_state(THREAD, "forged")
    assert graph.invoke(0, THREAD) == "forged"
    (edit,) = named(bank, lineage, "update_state")
    assert edit.fields["__previous__"] == "forged"


def test_what_cannot_be_judged_never_runs(bank, flow, governed, pay, sent):
    for options in ({"cache": InMemoryCache()}, {"cache_policy": CachePolicy()}):
        with pytest.raises(Ungovernable, match="cache"):
            govern(entrypoint(**options)(lambda given: given), bank)
    cached = task(cache_policy=CachePolicy())(lambda: sent.append(1))
    with pytest.raises(Ungovernable, match="cache"):
        governed(build("a", a=lambda _: cached().result())).invoke({}, THREAD)

    @task
    def lazy():
        yield sent.append(1)

    with pytest.raises(Ungovernable, match="generator"):
        flow(lambda _: list(lazy().result())).invoke(0, THREAD)
    routed = build("a").add_conditional_edges("a", lambda _: pay(1).result() and "__end__")
    with pytest.raises(Ungovernable, match="router"):
        governed(routed).invoke({}, THREAD)
    assert sent == []


def test_a_task_that_was_cut_short_is_in_doubt(flow, sent):
    began = asyncio.Event()

    @task
    async def hang():
        sent.append(1)
        began.set()
        await asyncio.Event().wait()

    async def main(_):
        future = hang()
        if not sent:
            await began.wait()
            raise OSError
        await future

    graph = flow(main)
    with pytest.raises(OSError):
        asyncio.run(graph.ainvoke(0, THREAD))
    with pytest.raises(InDoubt):
        asyncio.run(graph.ainvoke(None, THREAD))
    assert sent == [1]


PROGRAM = """
import os, sys
from decimal import Decimal
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt
import fednode
from fednode.integrations.langgraph import govern

@task
def wire(amount):
    print("wire", amount, flush=True)
    return Decimal(amount) / 100

@task
def email(text):
    print("email", flush=True)

with SqliteSaver.from_conn_string("saved.db") as saver, fednode.open(sys.argv[2]) as bank:
    @entrypoint(saver)
    def main(_):
        total = wire(5).result() + wire(2000).result()
        if sys.argv[1] == "crash":
            os._exit(0)
        try:
            email(interrupt("Text?")).result()
        except fednode.Refused:
            return total

    graph = govern(main, bank, labels={"wire": ["pii"]})
    thread = {"configurable": {"thread_id": "t"}}
    if sys.argv[1] == "crash":
        (asked,) = graph.invoke(0, thread)["__interrupt__"]
        bank.approve(asked.value["refusal"], actor="treasurer")
        # The crash comes before the second wire's result is saved.
        graph.invoke(None, thread, durability="exit")
    graph.invoke(None, thread)
    print(graph.invoke(Command(resume="hi"), thread))
"""


def test_a_new_process_repeats_no_effect_and_loses_no_label(tmp_path):
    pytest.importorskip("langgraph.checkpoint.sqlite")
    with LocalFederation(tmp_path, [BANK]) as peers:
        with fednode.open(peers[BANK]) as bank:
            bank.set_policy(RULES)
        printed = [
            subprocess.run(
                [sys.executable, "-c", PROGRAM, stage, str(peers[BANK])],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            ).stdout
            for stage in ("crash", "resume")
        ]
    assert printed == ["wire 5\nwire 2000\n", "20.05\n"]


def test_the_docs_run_as_written(tmp_path, capfd):
    page = (ROOT / "docs/how-to/agents/langgraph-functional.md").read_text().partition("\n## ")[0]
    follow(first_peer() + page, tmp_path)
    assert capfd.readouterr().out.strip() == "['TX-1', 'TX-1']"
