"""Nodes are found by index, by filter and by key, and an altered one is not served."""

import os
import sqlite3
from contextlib import closing
from random import Random

import pytest

import fednode
from fednode import Proposal
from fednode.errors import Damaged
from fednode.partition.events import Events
from fednode.peer.directory import init_directory
from fednode.store import transaction as tables_module
from fednode.store.sql.urls import STORE_FILE
from fednode.store.tables.nodes import Filter
from fednode.v1 import node_pb2 as pb
from tests.store.test_store import EVENTS, alter, opened
from tests.support.peers import BANK


@pytest.fixture
def directory(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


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
        peer.commit_many([Proposal("tool", f"{BANK}/more", "c")] * 64)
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
