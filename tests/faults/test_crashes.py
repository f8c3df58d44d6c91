"""A quick part of what crashes.py runs."""

import shutil

import pytest

from tests.faults.crashes import ONE_BURST, Injector, kill_compaction, kill_under_load
from tests.faults.postgres_writes import server_injector

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def test_kills_under_load_lose_nothing(tmp_path, store_url):
    nodes, heads = kill_under_load(tmp_path, 2, store_url)
    assert min(nodes, heads) > 0


@needs_strace
def test_compaction_is_safe_to_kill(tmp_path):
    assert kill_compaction(tmp_path, ["rename", "unlink"]) >= 2


@needs_strace
def test_a_failed_write_loses_nothing(tmp_path):
    injector = Injector(tmp_path)
    points = injector.points()
    syncs = [point for point in points if point[0] == "fdatasync"]
    assert injector.inject(*syncs[0], "EIO", "goes on")
    assert injector.inject(*syncs[-1], "EIO", "dies")
    assert injector.inject(*next(one for one in points if one[0] == "write"), "ENOSPC", "goes on")
    assert injector.inject(*points[0], "ENOSPC", "dies")


@needs_strace
def test_a_failed_write_in_a_burst_loses_nothing(tmp_path):
    injector = Injector(tmp_path, ONE_BURST)
    assert injector.inject(*injector.points()[0], "ENOSPC", "dies")


@needs_strace
def test_a_failed_write_in_the_writers_backend_loses_nothing(tmp_path):
    with server_injector(tmp_path, "backend") as injector:
        assert injector.inject("fdatasync", 1, "EIO", "goes on")["reported"]
        assert injector.inject("pwrite64", 2, "ENOSPC", "stops")["reported"]


@needs_strace
def test_a_failed_write_in_the_wal_writer_loses_nothing(tmp_path):
    with server_injector(tmp_path, "walwriter") as injector:
        assert injector.inject("pwrite64", 1, "ENOSPC", "goes on")["restarts"]
