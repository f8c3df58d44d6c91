"""A label reaches every later step of a graph's run, except where the user keeps it away."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest

pytest.importorskip("langgraph")

from langgraph.config import get_store
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore

import fednode
from fednode.integrations.langgraph import current_run, govern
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
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811


class Narrow(TypedDict):
    text: str


NARROW = {"input_schema": Narrow}


def beside_a_read(bank, lineage, options, writes, body):
    """`last` runs after `read` has ended, and in another lane."""
    builder = build(
        "read wait>last", {"wait": NARROW, "last": options}, read=lambda s: writes, last=body
    )
    return govern(builder.compile(), bank, lineage=lineage, labels=PII)


@pytest.mark.parametrize(
    ("options", "writes"), [({}, {}), ({}, {"customer": "Ada"}), (NARROW, {"text": "Ada"})]
)
def test_a_label_in_another_lane_reaches_a_node(bank, lineage, start, email, options, writes):
    graph = beside_a_read(bank, lineage, options, writes, lambda s: email.invoke({}))
    with pytest.raises(fednode.Refused, match="personal data"):
        start(graph, {})
    ancestors = bank.query(ancestors_of=named(bank, lineage, "last")[0])
    assert "read" in {one.name for one in ancestors}


def test_a_narrow_node_and_its_steps_are_kept_apart(bank, lineage, start, email, sent):
    inner = build("email").compile()

    def mail(state):
        email.invoke({})
        current_run().call("tool", "email", dict)
        inner.invoke({})

    start(beside_a_read(bank, lineage, NARROW, {"customer": "Ada"}, mail), {})
    assert [one.envelope.labels for one in named(bank, lineage, "email")] == [[]] * 3


def test_a_label_gained_in_a_narrow_node_holds_in_it(bank, lineage):
    def mail(state):
        with ThreadPoolExecutor() as pool:
            pool.submit(read.invoke, {}).result()
        current_run().call("tool", "email", dict)

    graph = govern(build("a", {"a": NARROW}, a=mail).compile(), bank, lineage=lineage, labels=PII)
    with pytest.raises(fednode.Refused, match="personal data"):
        graph.invoke({})


def test_a_narrow_node_gets_the_labels_of_an_earlier_turn(bank, lineage):
    govern(build("read").compile(), bank, lineage=lineage, labels=PII).invoke({}, THREAD)
    graph = govern(build("email", {"email": NARROW}).compile(), bank, lineage=lineage)
    with pytest.raises(fednode.Refused, match="personal data"):
        graph.invoke({"text": "Ada"}, THREAD)


def test_an_approval_is_not_for_a_step_with_a_further_label(bank, lineage, governed, wire, sent):
    graph = governed(agent([wire], ("wire", {"amount": 5000})))
    (first,) = waiting(graph.invoke(GO, THREAD))
    bank.approve(first, actor="treasurer")
    bank.commit(fednode.Proposal("tool", f"{lineage}/t", "read", labels=["pii"]))
    (second,) = waiting(graph.invoke(None, THREAD))
    assert (bank.get(second).envelope.labels, sent) == ([f"{BANK}:pii"], [])
    bank.approve(second, actor="treasurer")
    graph.invoke(None, THREAD)
    assert sent == [5000]


@pytest.mark.parametrize("how", ["get", "search", "closure"])
def test_a_label_goes_through_the_store(bank, lineage, start, how):
    store = InMemoryStore()
    store.put(("notes",), "clean", {"text": "hello"})

    def recall(state):
        if how == "search" and state["text"] != "clean":
            assert len(get_store().search((), limit=2)) == 2
        else:
            (store if how == "closure" else get_store()).get(("notes",), state["text"])

    def graph(builder, **options):
        return govern(builder.compile(store=store), bank, lineage=lineage, **options)

    writer = build("read", read=lambda s: get_store().put(("notes",), "ada", {"text": "Ada"}))
    start(graph(writer, labels=PII), {})
    reader = graph(build("recall>email", recall=recall))
    start(reader, {"text": "clean"})
    with pytest.raises(fednode.Refused, match="personal data"):
        start(reader, {"text": "ada"})
    assert store.list_namespaces() == [("notes",)]
    assert [one.value for one in store.search((), offset=1)] == [{"text": "Ada"}]


def test_a_label_goes_through_a_store_that_queues(bank, lineage):
    held = InMemoryStore()

    class Queueing(AsyncBatchedBaseStore):
        async def abatch(self, ops):
            return held.batch(ops)

    async def remember(state):
        await get_store().aput(("notes",), "ada", {})

    async def recall(state):
        await get_store().aget(("notes",), "ada")

    async def both():
        store = Queueing()
        for builder, labels in (
            (build("read", read=remember), PII),
            (build("recall>email", recall=recall), {}),
        ):
            graph = govern(builder.compile(store=store), bank, lineage=lineage, labels=labels)
            await graph.ainvoke({})

    with pytest.raises(fednode.Refused, match="personal data"):
        asyncio.run(both())
