import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import fednode
from fednode.errors import NewerFormat, StorageFailure
from fednode.graph.hashing import algorithm_named
from fednode.partition.events import Events
from fednode.peer.directory import init_directory
from fednode.store import writer
from fednode.store.sql.sqlite import Sqlite
from fednode.store.sql.urls import STORE_FILE, database_at
from fednode.store.store import Store
from fednode.tlog.merkle import leaf_hash, root_of
from fednode.v1 import node_pb2 as pb
from tests.faults.crashes import NO_BURST, ONE_BURST
from tests.support.peers import BANK, eventually

EVENTS = Events(algorithm_named("sha256"), lambda: time.time_ns() // 1000, os.urandom)


def opened(path, url=""):
    return closing(Store(database_at(url, path) if url else Sqlite(path), BANK, "sha256"))


def append(transaction):
    return EVENTS.append(transaction, pb.Core(kind="policy"))


def checked_ids(store):
    """The log's ids, once it is known to be dense and to have the root that the store gives."""
    entries = [entry for page in store.pages(range(store.size)) for entry, _ in page]
    ids = [entry.header.ref.id for entry in entries]
    assert store.durable.root() == root_of([leaf_hash(id) for id in ids])
    assert [entry.header.core.seq for entry in entries] == list(range(store.size))
    return ids


def as_one_group(store, jobs):
    """Holds the writer with one entry until all the jobs wait. Returns their futures."""
    holding = threading.Event()

    def hold(transaction):
        holding.set()
        eventually(lambda: len(store._writer._waiting) == len(jobs))
        return append(transaction)

    with ThreadPoolExecutor(len(jobs) + 1) as pool:
        holder = pool.submit(store.write, hold)
        holding.wait()
        futures = [pool.submit(store.write, job) for job in jobs]
    holder.result()
    return futures


@pytest.fixture
def directory(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


def test_many_threads_give_a_dense_log_with_the_right_root(tmp_path, store_url):
    with opened(tmp_path / "db", store_url) as store, ThreadPoolExecutor(16) as pool:
        entries = list(pool.map(store.write, [append] * 601))
        ids = checked_ids(store)
    assert {entry.position: entry.header.ref.id for entry in entries} == dict(enumerate(ids))
    with opened(tmp_path / "db", store_url) as store:
        assert checked_ids(store) == ids


def test_a_failing_job_takes_back_only_its_own_writes(tmp_path, store_url):
    lost = []

    def fail(transaction):
        # Enough to complete a stored subtree.
        lost.extend(append(transaction) for _ in range(20))
        transaction.mark("role", "", lost[-1])
        raise ValueError

    with opened(tmp_path / "db", store_url) as store:
        with pytest.raises(ValueError):
            store.write(fail)
        futures = as_one_group(store, [append, fail] * 10)
        assert all(isinstance(future.exception(), ValueError) for future in futures[1::2])
        kept = {future.result().header.ref.id for future in futures[::2]}
        assert set(checked_ids(store)[1:]) == kept
        assert not store.write(lambda tables: any(tables.find(one.header.ref) for one in lost))
        assert store.write(lambda tables: tables.marked("role")) is None


def test_a_full_disk_acknowledges_nothing_and_the_store_recovers(tmp_path):
    def limit(pages):
        store.write(lambda tables: tables.session.run(f"PRAGMA max_page_count = {pages}"))

    def large(transaction):
        return EVENTS.append(transaction, pb.Core(kind="policy"), {"v": bytes(2**20)})

    with opened(tmp_path / "db") as store:
        limit(100)
        futures = as_one_group(store, [append, large, append])
        assert isinstance(futures[1].exception(), StorageFailure)
        kept = {future.result().header.ref.id for future in futures if not future.exception()}
        assert set(checked_ids(store)[1:]) == kept
        limit(100_000)
        assert store.write(large).header.ref.id == checked_ids(store)[-1]


WRITER = """
import os, sys, threading, fednode
peer = fednode.open(sys.argv[1])
def write():
    while True:
        batch = peer.commit_many([fednode.Proposal("tool", "bank.example/run", "step")] * 3)
        os.write(1, f"{batch[-1].ref}\\n".encode())
for _ in range(4):
    threading.Thread(target=write).start()
"""


def test_acknowledged_commits_survive_sigkill(directory):
    acknowledged = set()
    for count in (20, 150):
        command = [sys.executable, "-c", WRITER, directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                lines = [process.stdout.readline() for _ in range(count)]
            finally:
                process.kill()
            acknowledged.update(line.strip() for line in (*lines, *process.stdout))
    with fednode.open(directory) as peer:
        stored = {node.ref for node in peer.query(kind="tool")}
    assert len(acknowledged) >= 170
    assert acknowledged <= stored
    assert len(stored) % 3 == 0
    with opened(directory / STORE_FILE) as store:
        checked_ids(store)


GROUPS = """
import os, pathlib, sys
from tests.store.test_store import append, as_one_group, opened
with opened(pathlib.Path(sys.argv[1])) as store:
    store.write(append)
    os.write(1, b"MARK")
    for _ in range(5):
        as_one_group(store, [append] * 20)
    os.write(1, b"MARK")
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace: apt install strace")
@pytest.mark.parametrize("bursts", [NO_BURST, ONE_BURST], ids=["alone", "in a burst"])
def test_one_sync_for_each_group(tmp_path, bursts):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=fsync,fdatasync,write", "-o", trace]
    command = [*strace, sys.executable, "-c", bursts + GROUPS, tmp_path / "db"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=120)
    # Each round is two groups: the entry that holds the writer, and the twenty that waited.
    assert trace.read_text().split("MARK")[1].count("sync(") == 10


def alter(directory, sql):
    with closing(sqlite3.connect(directory / STORE_FILE)) as database, database:
        database.execute(sql)


def test_a_store_that_is_not_ours_is_not_opened(directory):
    path = directory / STORE_FILE
    fednode.open(directory).close()
    with pytest.raises(StorageFailure, match="belongs to bank.example@sha256"):
        Store(Sqlite(path), BANK, "sha3-512")
    alter(directory, "UPDATE meta SET value = '999' WHERE name = 'format'")
    with pytest.raises(NewerFormat):
        fednode.open(directory)
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(StorageFailure, match="not a database"):
        fednode.open(directory)


def test_a_commit_that_fails_keeps_the_remedy_of_its_cause(tmp_path, monkeypatch):
    def fail(_writer):
        raise StorageFailure("no way", remedy="Mend it.")

    with opened(tmp_path / "store") as store:
        monkeypatch.setattr("fednode.store.writer.Writer._check_nothing_lost", fail)
        with pytest.raises(StorageFailure, match="may not have been stored: no way") as raised:
            store.write(append)
    assert raised.value.remedy == "Mend it."


def test_a_bulk_write_rests_only_for_writes_that_it_held_up(tmp_path, monkeypatch):
    clock, rests = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(
        writer, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=rests.append)
    )
    with opened(tmp_path / "db") as store, ThreadPoolExecutor(1) as pool:

        def write(seconds, is_in_the_way):
            def work(transaction):
                clock.now += seconds
                if is_in_the_way:
                    others.append(pool.submit(store.write, append))
                    eventually(lambda: store._writer._waiting)

            others = []
            store.write_bulk(work)
            for other in others:
                other.result()

        write(0.5, False)
        write(0.25, True)
        write(60, True)
    assert rests == [0.25, 1.0]
