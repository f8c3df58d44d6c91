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
from random import Random

import pytest

import fednode
from fednode import Proposal
from fednode.errors import Damaged, NewerFormat, StorageFailure
from fednode.graph.hashing import algorithm_named
from fednode.partition.events import Events
from fednode.peer.directory import init_directory
from fednode.store import transaction as tables_module
from fednode.store.sql.sqlite import Sqlite
from fednode.store.sql.urls import STORE_FILE, database_at
from fednode.store.store import Store
from fednode.store.tables.nodes import Filter
from fednode.tlog.merkle import leaf_hash, root_of
from fednode.v1 import node_pb2 as pb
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
def test_one_sync_for_each_group(tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=fsync,fdatasync,write", "-o", trace]
    command = [*strace, sys.executable, "-c", GROUPS, tmp_path / "db"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=120)
    # Each round is two groups: the entry that holds the writer, and the twenty that waited.
    assert trace.read_text().split("MARK")[1].count("sync(") == 10


def test_every_query_uses_an_index(directory, monkeypatch):
    statements = []
    connect = sqlite3.connect

    def tracing(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", tracing)
    with fednode.open(directory) as peer, closing(connect(directory / STORE_FILE)) as database:
        run = peer.run(f"{BANK}/run")
        first, last = run.commit("tool", "a", key="a"), run.commit("tool", "b")
        for index, filters in (
            ("nodes_by_seq", {"lineage": run.lineage, "kind": "tool", "since": "1h"}),
            ("facets USING PRIMARY KEY", {"kind": "tool", "zone": "default"}),
            ("facets USING PRIMARY KEY", {"zone": "default"}),
            ("facets USING PRIMARY KEY", {"since": "1h"}),
            ("facets USING PRIMARY KEY", {"until": last.time, "kind": "tool"}),
            ("nodes_by_key", {"lineage": run.lineage, "key": "a"}),
            ("nodes_by_id", {"ancestors_of": last}),
            ("edges USING PRIMARY KEY", {"descendants_of": first}),
        ):
            statements.clear()
            assert list(peer.query(**filters))
            plans = [
                row[3]
                for sql in statements
                if sql.startswith("SELECT")
                for row in database.execute(f"EXPLAIN QUERY PLAN {sql}")
            ]
            assert any(index in plan for plan in plans), plans
            assert not any(plan.startswith("SCAN") for plan in plans), plans


def alter(directory, sql):
    with closing(sqlite3.connect(directory / STORE_FILE)) as database, database:
        database.execute(sql)


def test_filters_agree_with_a_plain_scan_across_blocks(tmp_path, store_url):
    rng, time = Random(1), 10**15

    def clock():
        nonlocal time
        # It sometimes goes back.
        time += rng.randrange(-400_000, 900_000)
        return time

    def fill(transaction):
        events = Events(EVENTS.algorithm, clock, os.urandom)
        kinds = rng.choices(["policy", "handover", "compaction"], [90, 1, 9], k=300)
        return [events.append(transaction, pb.Core(kind=kind)) for kind in kinds]

    with opened(tmp_path / "db", store_url) as store:
        entries = store.write(fill)
        times = [None, *(entry.header.core.time for entry in rng.sample(entries, 4))]
        for _ in range(200):
            wanted = Filter(
                rng.choice([0, 63, 64, 65, 200, 256, 300]),
                kind=rng.choice(["", "handover", "compaction", "tool"]),
                zone=rng.choice(["", "default", "other"]),
                since=rng.choice([None, *times]),
                until=rng.choice([None, *times]),
            )
            with store.reading() as tables:
                found = list(tables.nodes.matching(wanted))
            assert found == [at for at, one in entries[: wanted.size] if wanted.passes(one.core)]


def test_a_key_is_found_after_the_caches_are_emptied(directory, monkeypatch):
    monkeypatch.setattr(tables_module, "_CACHED_ITEMS", 4)
    proposals = [
        Proposal("tool", f"{BANK}/{n % 3}", "work", key=f"{'k' * 600}{n}") for n in range(30)
    ]
    with fednode.open(directory) as peer:
        nodes = [peer.commit_many(proposals[: count + 1])[-1] for count in range(30)]
        assert (peer.commit_many(proposals), peer.status()["size"]) == (nodes, 30)


@pytest.mark.parametrize(("table", "column"), [("nodes", "header"), ("bodies", "body")])
def test_an_altered_row_is_not_served(directory, table, column):
    with fednode.open(directory) as peer:
        node, _ = peer.commit_many([Proposal("tool", BANK, "a", fields={"n": 1})] * 2)
    alter(
        directory,
        f"UPDATE {table} SET {column} = (SELECT {column} FROM {table} WHERE position = 1)",
    )
    with pytest.raises(Damaged), fednode.open(directory) as peer:
        peer.get(node)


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
