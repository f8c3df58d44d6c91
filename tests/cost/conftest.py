import sqlite3
import sys
from collections import Counter
from contextlib import contextmanager, suppress

import pytest


@pytest.fixture(autouse=True, scope="module")
def no_bursts():
    """Whether a commit is part of one depends on the clock, and no count here may."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fednode.store.sql.sqlite_writer.BURST_COMMITS", sys.maxsize)
        yield


@pytest.fixture
def counting(monkeypatch):
    """Counts this thread's function calls, and the steps of SQLite's virtual machine."""
    work, connect = Counter(), sqlite3.connect

    def step():
        work["steps"] += 1

    def call(frame, event, _argument):
        work["calls"] += event in ("call", "c_call") and frame.f_code is not step.__code__

    def connected(*arguments, **options):
        connection = connect(*arguments, **options)
        connections.append(connection)
        if sys.getprofile():
            connection.set_progress_handler(step, 1)
        return connection

    def watch(handler):
        for connection in connections:
            # It may have been closed.
            with suppress(sqlite3.ProgrammingError):
                connection.set_progress_handler(handler, 1)

    @contextmanager
    def counted():
        work.clear()
        result = Counter()
        watch(step)
        sys.setprofile(call)
        try:
            yield result
        finally:
            sys.setprofile(None)
            watch(None)
        result.update(work)

    connections = []
    monkeypatch.setattr(sqlite3, "connect", connected)
    # Or the main thread would hand the peer's work to another, whose calls are not counted.
    for module in ("concurrency", "run.step"):
        monkeypatch.setattr(f"fednode.sdk.{module}.is_exposed", lambda: False)
    return counted
