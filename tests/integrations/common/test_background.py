"""The guard on background threads leaves ordinary threads and pools as they were."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fednode.integrations.common.queues import follow_queues


@pytest.fixture(autouse=True)
def guarded():
    follow_queues()


def test_a_monitor_may_call_run_as_a_method():
    """As Sentry's SDK does, which takes the function out of the bound method."""
    ran = []

    class Monitored(threading.Thread):
        def _bootstrap(self):
            run = getattr(self.run, "__func__", self.run)
            self.run = lambda: run(self)
            super()._bootstrap()

    thread = Monitored(target=ran.append, args=[1])
    thread.start()
    thread.join()
    assert ran == [1]


def test_an_ended_thread_is_freed_at_once():
    thread = threading.Thread(target=int)
    held = weakref.ref(thread)
    gc.disable()
    try:
        thread.start()
        thread.join()
        del thread
        assert held() is None
    finally:
        gc.enable()


def test_a_pool_may_pickle_its_work():
    """As `InterpreterPoolExecutor` does, for an interpreter that cannot import fednode."""
    pickled = []
    with ThreadPoolExecutor(1) as pool:
        work = pool._work_queue
        pool._work_queue = SimpleNamespace(put=pickled.append)
        pool._adjust_thread_count = int
        pool.submit(pow, 2, 3)
        pool._work_queue = work
    (item,) = pickled
    data = pickle.dumps(item.fn if hasattr(item, "fn") else item.task[0])
    assert b"fednode" not in data
    assert pickle.loads(data)(2, 3) == 8
