"""Cancels a task at a chosen moment of a commit."""

import asyncio
import threading
from contextlib import contextmanager

import anyio.to_thread
import pytest

from fednode.sdk import concurrency
from fednode.sdk.client.client import Client


@contextmanager
def during_commit(kind, act, name=None):
    """Calls `act` in the thread that is about to send the first proposal of that kind."""
    send, met = Client.send, []

    def sending(self, proposals):
        if not met and proposals[0].kind == kind and name in (None, proposals[0].name):
            met.append(True)
            act()
        return send(self, proposals)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Client, "send", sending)
        patch.setattr(concurrency, "GRACE_SECONDS", 60)
        yield
    assert met


async def cancelled_in_commit(work, kind, name=None, times=100):
    """Cancels the task again and again, while that commit is held up."""
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

    async def cancel():
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0)
        sent.set()

    def hold():
        asyncio.run_coroutine_threadsafe(cancel(), loop).result()

    sent = asyncio.Event()
    with during_commit(kind, hold, name):
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()
        await sent.wait()


class Crowd:
    """Takes every thread of anyio's, as a busy server's sync handlers do."""

    def __init__(self):
        self._may_leave = threading.Event()

    async def come(self):
        limiter = anyio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        self._task = asyncio.create_task(anyio.to_thread.run_sync(self._may_leave.wait))
        while limiter.available_tokens:  # noqa: ASYNC110 - a limiter tells nobody
            await asyncio.sleep(0)

    async def go(self):
        self._may_leave.set()
        await self._task


def statuses(peer, lineage, name=None):
    outcomes = peer.query(lineage, kind="outcome")
    return [one.record["status"] for one in outcomes if name in (None, one.name)]
