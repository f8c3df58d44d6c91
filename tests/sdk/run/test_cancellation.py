"""Work that has ended keeps its record, and a step that never began is not left in doubt."""

import asyncio
import threading

import anyio
import anyio.from_thread
import pytest

import fednode
from tests.support.cancelling import Crowd, cancelled_in_commit, during_commit, statuses
from tests.support.peers import eventually

pytestmark = pytest.mark.parametrize("site", ["embedded", "served"], indirect=True)


async def block(run, work):
    async with run.step("tool", "pay") as step:
        step.output(result=await work())


async def call(run, work):
    await run.acall("tool", "pay", work)


async def governed(run, work):
    async with run:
        await fednode.governed("tool", "pay")(work)()


async def stream(run, work):
    async def items():
        yield await work()

    async for _ in await run.acall("tool", "pay", items):
        pass


FORMS = pytest.mark.parametrize("form", [block, call, governed, stream])


async def pay():
    return "TX-1"


@FORMS
@pytest.mark.parametrize("fails", [False, True])
def test_cancelled_while_every_thread_is_taken(bank, run, form, fails):
    async def work():
        await crowd.come()
        asyncio.current_task().cancel()
        return 1 / 0 if fails else "TX-1"

    async def main():
        task = asyncio.create_task(form(run, work))
        await asyncio.wait([task])
        await crowd.go()
        assert task.cancelled()

    crowd = Crowd()
    asyncio.run(main())
    assert statuses(bank, run.lineage) == ["failed" if fails else "ok"]


@FORMS
def test_cancelled_again_and_again(bank, run, form):
    async def main():
        await cancelled_in_commit(form(run, pay), "outcome")
        assert statuses(bank, run.lineage) == ["ok"]

    asyncio.run(main())


@pytest.mark.parametrize(("kind", "status"), [("tool", "interrupted"), ("outcome", "ok")])
def test_a_timeout_is_still_a_timeout(bank, run, kind, status):
    async def expire(limit):
        limit.reschedule(0)
        await asyncio.sleep(0.01)

    async def main():
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        with (
            during_commit(
                kind, lambda: asyncio.run_coroutine_threadsafe(expire(limit), loop).result()
            ),
            pytest.raises(TimeoutError),
        ):
            async with limit:
                await call(run, pay)
        assert asyncio.current_task().cancelling() == 0
        await run.acall("tool", "next", pay)

    asyncio.run(main())
    assert statuses(bank, run.lineage) == [status, "ok"]


@FORMS
def test_the_loop_shuts_down(bank, run, form):
    async def work():
        await crowd.come()
        ended.set()
        return "TX-1"

    async def main():
        tasks.append(asyncio.create_task(form(run, work)))
        await ended.wait()

    crowd, ended, tasks = Crowd(), asyncio.Event(), []
    try:
        asyncio.run(main())
    finally:
        crowd._may_leave.set()
    assert statuses(bank, run.lineage) == ["ok"]


@FORMS
@pytest.mark.parametrize("resumed", [False, True])
def test_cancelled_during_admission_it_runs_once_later(bank, run, form, resumed):
    async def work():
        ran.append(1)

    async def main():
        await cancelled_in_commit(form(run, work), "tool")
        assert (ran, statuses(bank, run.lineage)) == ([], ["interrupted"])
        await form(bank.run(run.lineage, actor="agent") if resumed else run, work)
        if form is not block:
            await form(bank.run(run.lineage, actor="agent"), work)

    ran = []
    asyncio.run(main())
    assert (ran, statuses(bank, run.lineage)) == ([1], ["interrupted", "ok"])


def test_after_a_cancelled_admission_other_calls_go_on(bank, run):
    async def main():
        await cancelled_in_commit(wire(1), "tool")
        await wire(2)
        await wire(1)

    @run.recorded("tool")
    async def wire(amount):
        sent.append(amount)

    sent = []
    asyncio.run(main())
    assert sent == [2, 1]
    with pytest.raises(fednode.Diverged):
        bank.run(run.lineage, actor="agent").call("tool", "wire", sent.append, {"amount": 1})
    assert sent == [2, 1]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
@pytest.mark.parametrize(("kind", "status"), [("tool", "interrupted"), ("outcome", "ok")])
def test_a_cancel_scope(bank, run, library, kind, status):
    async def main():
        async with anyio.from_thread.BlockingPortal() as portal:
            with (
                anyio.CancelScope() as scope,
                during_commit(kind, lambda: portal.call(scope.cancel)),
            ):
                await call(run, pay)

    anyio.run(main, backend=library)
    assert statuses(bank, run.lineage) == [status]


def test_a_cancelled_admission_waits_only_briefly_for_the_peer(bank, run, monkeypatch):
    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(call(run, pay))
        with during_commit("tool", lambda: (loop.call_soon_threadsafe(task.cancel), back.wait())):
            monkeypatch.setattr(fednode.sdk.concurrency, "GRACE_SECONDS", 0.01)
            await asyncio.wait([task])
            monkeypatch.undo()
        back.set()

    back = threading.Event()
    asyncio.run(main())
    assert eventually(lambda: statuses(bank, run.lineage)) == ["interrupted"]


@pytest.mark.parametrize("ending", ["areply", "arefuse", "afail", "raise"])
def test_a_reply_and_its_receipt_are_kept(bank, run, ending):
    async def serve():
        async with bank.accept(order, actor="helper") as job:
            await crowd.come()
            asyncio.current_task().cancel()
            if ending == "raise":
                raise ValueError
            await getattr(job, ending)(verdict="clear")

    async def receive():
        asyncio.current_task().cancel()
        await run.areceive(order)

    async def main():
        for work in (serve, receive):
            await asyncio.wait([asyncio.create_task(work())])
        await crowd.go()

    crowd, order = Crowd(), run.delegate("screen", delegate="helper")
    asyncio.run(main())
    expected = {"areply": "ok", "arefuse": "refused"}.get(ending, "failed")
    assert statuses(bank, run.lineage) == [expected]


def test_a_label_is_kept(bank, run):
    async def read():
        async with run.step("tool", "read") as step:
            asyncio.current_task().cancel()
            await step.alabel("pii")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read())
    assert f"{bank.partition}:pii" in run.commit("tool", "send").envelope.labels
