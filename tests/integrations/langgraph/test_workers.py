"""While a node runs, a call that belongs to no node must be said to work for none."""

import asyncio
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest

pytest.importorskip("langgraph")

import anyio.to_thread

import fednode
from fednode.errors import Ungovernable
from fednode.integrations.langgraph import ungoverned
from tests.support.graphs import (  # noqa: F401
    THREAD,
    bank,
    build,
    governed,
    parents,
    scripted,
    sent,
    start,
    waiting,
    wire,
)
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def node_running(governed):
    """A node of a graph that refers to no tool and no model."""

    @contextmanager
    def running():
        began, done = threading.Event(), threading.Event()
        graph = governed(build("a", a=lambda state: began.set() or (done.wait(30) and None)))
        with ThreadPoolExecutor(1) as pool:
            turn = pool.submit(graph.invoke, {}, THREAD)
            assert began.wait(30)
            try:
                yield
            finally:
                done.set()
            turn.result()

    return running


def in_a_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def in_a_bare_thread(call):
    result = Future()

    def work():
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work).start()
    return result.result(30)


async def awaited(call):
    return call()


PLACES = {
    "main": lambda call: call(),
    "task": lambda call: asyncio.run(awaited(call)),
    "anyio": lambda call: asyncio.run(anyio.to_thread.run_sync(call)),
    "pool": in_a_thread,
    "thread": in_a_bare_thread,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_call_must_say_that_it_serves_no_node(bank, lineage, node_running, wire, sent, place):
    calls = [
        lambda: wire.invoke({"amount": 1}),
        lambda: wire.func(2),
        lambda: scripted().invoke("hi"),
        lambda: scripted().batch(["one", "two"]),
    ]
    with node_running():
        for call in calls:
            with pytest.raises(Ungovernable, match="may be working") as raised:
                PLACES[place](call)
            assert "with ungoverned():" in raised.value.remedy
        assert sent == []
        for call in calls:
            ungoverned(PLACES[place])(call)
    PLACES[place](calls[0])
    assert (sent, parents(bank, lineage)) == ([1, 2, 1], {"a<"})


def test_a_step_of_another_run_excuses_no_call(bank, lineage, node_running, wire, sent):
    job = fednode.governed(name="job")(lambda: wire.invoke({"amount": 5000}))
    with node_running(), bank.run(f"{lineage}/other"), pytest.raises(Ungovernable):
        job()
    assert sent == []


def test_a_pools_thread_keeps_nothing_that_was_said(node_running, wire):
    with ThreadPoolExecutor(1) as pool, node_running():
        with ungoverned():
            assert pool.submit(wire.invoke, {"amount": 1}).result() == "TX-1"
        assert isinstance(pool.submit(wire.invoke, {"amount": 1}).exception(), Ungovernable)


def test_it_decorates_async_functions_and_generators(node_running, wire, sent):
    @ungoverned()
    async def handler():
        return await asyncio.create_task(wire.ainvoke({"amount": 1}))

    @ungoverned
    def lines():
        try:
            yield wire.invoke({"amount": (yield wire.invoke({"amount": 2}))})
        finally:
            wire.invoke({"amount": 4})

    @ungoverned()
    async def events():
        yield await wire.ainvoke({"amount": 5})
        yield await wire.ainvoke({"amount": 6})

    async def serve():
        assert await handler() == "TX-1"
        reading = lines()
        assert (next(reading), reading.send(3)) == ("TX-2", "TX-3")
        with pytest.raises(Ungovernable):
            wire.invoke({"amount": 0})
        reading.close()
        async for _ in events():
            with pytest.raises(Ungovernable):
                await wire.ainvoke({"amount": 0})

    with node_running():
        asyncio.run(serve())
    assert sent == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("inside", [nullcontext, ungoverned])
def test_a_graph_inside_it_is_governed(governed, start, wire, sent, place, inside):
    def pay(state):
        with inside():
            PLACES[place](lambda: wire.invoke({"amount": 5000}))

    with ungoverned():
        result = start(governed(build("pay", pay=pay)), {}, THREAD)
    assert (len(waiting(result)), sent) == (1, [])


def test_a_queues_worker_is_judged_for_the_node_that_carries(bank, lineage, governed, start, wire):
    orders = queue.Queue()

    def pay(state):
        orders.put(fednode.carry(lambda: wire.invoke({"amount": 5})))
        return {"text": worker.result()}

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(lambda: orders.get(timeout=30)())  # noqa: PLW0108
        start(governed(build("pay", pay=pay)), {}, THREAD)
    assert parents(bank, lineage) == {"pay<", "wire<pay"}
