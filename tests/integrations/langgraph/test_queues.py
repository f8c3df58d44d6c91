"""A job that a node queues is judged in that node, or does not run."""

import asyncio
import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from unittest.mock import AsyncMock

import pytest

pytest.importorskip("langgraph")

from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.store.memory import InMemoryStore

import fednode
from fednode.errors import Ungovernable
from fednode.integrations.langgraph import current_run, govern, ungoverned
from tests.support.graphs import (  # noqa: F401
    agent,
    bank,
    build,
    governed,
    named,
    scripted,
    sent,
    start,
    wire,
)
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811


def thread(name):
    return {"configurable": {"thread_id": name}}


class Worker:
    """It takes each job at once, and begins it only when told."""

    def __init__(self, kind=queue.Queue):
        self.jobs, self._results = kind(), queue.SimpleQueue()
        self._may_begin = threading.Semaphore(0)

    def start(self):
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self):
        while True:
            job = self.jobs.get()
            self._may_begin.acquire()
            try:
                self._results.put(job())
            except fednode.FednodeError as error:
                self._results.put(error.code)

    def result(self):
        self._may_begin.release()
        return self._results.get(timeout=30)


@pytest.mark.parametrize(
    "kind", [queue.Queue, queue.LifoQueue, queue.PriorityQueue, queue.SimpleQueue]
)
def test_a_job_that_starts_after_its_node(bank, lineage, governed, start, wire, sent, kind):
    worker = Worker(kind)
    worker.start()
    calls = [
        lambda: wire.invoke({"amount": 1}),
        lambda: wire.func(2),
        lambda: scripted().invoke(""),
    ]
    for call in calls:
        start(
            governed(build("a", a=lambda state, call=call: worker.jobs.put(call))), {}, thread("t")
        )
        assert worker.result() == "ungovernable"

    def carry(state):
        worker.jobs.put(fednode.carry(lambda: wire.invoke({"amount": 3})))

    start(governed(build("a", a=carry)), {}, thread("t"))
    assert (worker.result(), sent, len(named(bank, lineage, "wire"))) == ("TX-3", [3], 1)


@pytest.mark.parametrize("how", ["tool", "governed", "current_run", "graph", "store", "thread"])
def test_a_worker_that_one_run_started_serves_no_other(bank, lineage, governed, wire, sent, how):
    worker, store = Worker(), InMemoryStore()
    inner = build("pay", pay=lambda state: sent.append(1)).compile()

    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(wire.invoke, {"amount": 1}).result()

    job = {
        "tool": lambda: wire.invoke({"amount": 1}),
        "governed": fednode.governed(name="pay")(lambda: sent.append(1)),
        "current_run": lambda: current_run().call("tool", "pay", lambda: sent.append(1)),
        "graph": lambda: inner.invoke({}),
        "store": lambda: (store.get(("notes",), "ada"), sent.append(1)),
        "thread": in_another_thread,
    }[how]
    other = governed(build("b", b=lambda state: worker.jobs.put(job)), labels={"b": ["pii"]})
    results = []

    def first(state):
        worker.start()
        worker.jobs.put(job)
        results.append(worker.result())
        has_fed.set()
        assert was_fed.wait(30)
        results.append(worker.result())

    has_fed, was_fed = threading.Event(), threading.Event()
    graph = govern(build("a", a=first).compile(store=store), bank, lineage=lineage)
    turn = threading.Thread(target=graph.invoke, args=({}, thread("one")))
    turn.start()
    assert has_fed.wait(30)
    other.invoke({}, thread("two"))
    was_fed.set()
    turn.join()
    assert ([one == "ungovernable" for one in results], sent) == ([False, True], [1])


@pytest.mark.parametrize("has_timeout", [False, True])
def test_a_task_that_reads_a_queue(governed, wire, sent, has_timeout):
    async def serve():
        jobs, may_begin = asyncio.Queue(), asyncio.Event()

        async def work():
            amount = await (asyncio.wait_for(jobs.get(), 30) if has_timeout else jobs.get())
            await may_begin.wait()
            with pytest.raises(Ungovernable, match="reader of a queue"):
                await wire.ainvoke({"amount": amount})
            with ungoverned():
                await wire.ainvoke({"amount": 2})

        async def order(state):
            await jobs.put(1)

        graph = governed(build("order", order=order))
        worker = asyncio.create_task(work())
        await graph.ainvoke({}, thread("t"))
        may_begin.set()
        await worker
        await wire.ainvoke({"amount": 3})

    asyncio.run(serve())
    assert sent == [2, 3]


@pytest.mark.parametrize("is_async", [False, True])
def test_nodes_may_share_a_pool(bank, lineage, governed, wire, is_async):
    pool = queue.Queue()
    pool.put(5)

    def pay(state):
        amount = pool.get()
        wire.invoke({"amount": amount})
        pool.put(amount)

    async def apay(state):
        pay(state)

    graph = governed(build("pay", pay=apay if is_async else pay))
    for name in "abc":
        asyncio.run(graph.ainvoke({}, thread(name)))
    assert len(named(bank, lineage, "wire")) == 3


def test_async_tools_may_share_a_pool(bank, lineage, governed, wire):
    pool = queue.Queue()
    pool.put(5)

    @tool
    async def pay() -> None:
        """Pays from the pool."""
        amount = pool.get()
        await wire.ainvoke({"amount": amount})
        pool.put(amount)

    for name in "ab":
        graph = governed(agent([pay], ("pay", {})))
        asyncio.run(graph.ainvoke({"messages": ["pay"]}, thread(name)))
    assert len(named(bank, lineage, "wire")) == 2


def test_the_main_thread_is_a_worker_until_its_reader_returns(governed, wire, sent):
    jobs = queue.Queue()
    governed(build("a", a=lambda state: jobs.put(1))).invoke({}, thread("t"))

    def work(source, call, raises):
        amount = source.get()
        with raises:
            call({"amount": amount})

    # As a function of another package, since this test goes on after it.
    elsewhere = FunctionType(work.__code__, {"__name__": "worker"})
    elsewhere(jobs, wire.invoke, pytest.raises(Ungovernable))
    wire.invoke({"amount": 2})
    assert sent == [2]


def test_the_reader_of_a_stream_is_no_worker(governed, wire, sent):
    graph = governed(build("a", a=lambda state: get_stream_writer()("chunk")))

    async def read():
        assert [one async for one in graph.astream({}, thread("a"), stream_mode="custom")]
        assert [one async for one in graph.astream_events({}, thread("b"))]
        await wire.ainvoke({"amount": 1})

    asyncio.run(read())
    assert list(graph.stream({}, thread("c"), stream_mode="custom")) == ["chunk"]
    wire.invoke({"amount": 2})
    assert sent == [1, 2]


@pytest.mark.parametrize("how", ["to_thread", "executor", "two_queues"])
def test_a_task_that_waits_for_its_job_elsewhere(governed, wire, sent, how):
    async def serve():
        jobs = asyncio.Queue() if how == "two_queues" else queue.Queue()
        may_begin = asyncio.Event()

        async def take():
            if how == "to_thread":
                return await asyncio.to_thread(jobs.get, timeout=30)
            if how == "executor":
                return await asyncio.get_running_loop().run_in_executor(None, jobs.get, True, 30)
            job, stop = (asyncio.create_task(one.get()) for one in (jobs, asyncio.Queue()))
            await asyncio.wait([job, stop], return_when=asyncio.FIRST_COMPLETED)
            return job.result()

        async def work():
            amount = await take()
            await may_begin.wait()
            await wire.ainvoke({"amount": amount})

        async def order(state):
            jobs.put_nowait(5000)

        graph = governed(build("order", order=order))
        worker = asyncio.create_task(work())
        await asyncio.sleep(0)
        await graph.ainvoke({}, thread("t"))
        may_begin.set()
        with pytest.raises(Ungovernable, match="reader of a queue"):
            await worker

    asyncio.run(serve())
    assert sent == []


@pytest.mark.parametrize("kind", [queue.Queue, asyncio.Queue])
def test_a_read_that_ended_before_the_node_took_no_job(governed, wire, sent, kind):
    async def serve():
        pool = kind()
        graph = governed(build("a", a=lambda state: pool.put_nowait(2)))
        pool.put_nowait(1)
        amount = await pool.get() if kind is asyncio.Queue else pool.get()
        with pytest.raises((queue.Empty, asyncio.QueueEmpty)):
            pool.get_nowait()
        await graph.ainvoke({}, thread("t"))
        await wire.ainvoke({"amount": amount})

    asyncio.run(serve())
    assert sent == [1]


def test_a_queue_can_still_be_mocked(governed):
    governed(build("a"))
    jobs = AsyncMock(spec=asyncio.Queue)
    jobs.get.return_value = 1
    assert asyncio.run(jobs.get()) == 1
    assert inspect.iscoroutinefunction(asyncio.Queue.get)


@pytest.mark.parametrize("how", ["tool", "governed", "thread"])
def test_a_thread_that_outlives_its_node_serves_no_later_run(governed, start, wire, sent, how):
    worker = Worker(queue.SimpleQueue)

    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(wire.invoke, {"amount": 1}).result()

    job = {
        "tool": lambda: wire.invoke({"amount": 1}),
        "governed": fednode.governed(name="pay")(lambda: sent.append(1)),
        "thread": in_another_thread,
    }[how]
    start(governed(build("a", a=lambda state: worker.start())), {}, thread("first"))
    other = governed(build("b", b=lambda state: worker.jobs.put(job)), labels={"b": ["pii"]})
    start(other, {}, thread("second"))
    assert (worker.result(), sent) == ("ungovernable", [])


def test_a_job_at_second_hand(governed, start, wire, sent):
    worker, left = Worker(queue.SimpleQueue), []
    worker.start()
    start(governed(build("a", a=lambda state: left.append(7))), {}, thread("t"))

    def pass_on():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(wire.invoke, {"amount": left.pop()}).result()

    worker.jobs.put(pass_on)
    assert (worker.result(), sent) == ("ungovernable", [])
    worker.jobs.put(ungoverned(lambda: wire.invoke({"amount": 1})))
    assert (worker.result(), sent) == ("TX-1", [1])


def test_the_graphs_caller_goes_on_in_any_thread(governed, start, wire, sent):
    def program():
        start(governed(build("a", a=lambda state: None)), {}, thread("t"))
        wire.batch([{"amount": 1}, {"amount": 1}])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(program).result()
        pool.submit(wire.invoke, {"amount": 2}).result()
    assert sent == [1, 1, 2]


@pytest.mark.parametrize("how", ["batch", "batch_as_completed"])
def test_the_caller_of_a_batch_goes_on_too(governed, wire, sent, how):
    def program():
        graph = governed(build("a", a=lambda state: None))
        list(getattr(graph, how)([{}, {}], [thread("one"), thread("two")]))
        wire.invoke({"amount": 1})

    with ThreadPoolExecutor(1) as pool:
        pool.submit(program).result()
    assert sent == [1]
