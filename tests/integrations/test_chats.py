"""The usual chat of each framework costs each turn its own size, on the wire and on disk."""

import sqlite3
from contextlib import closing
from statistics import median

import pytest

from benchmarks import chats
from tests.support.peers import BANK
from tests.support.sites import served  # noqa: F401

TURNS = 16


def stored_bytes(directory):
    sizes = "SELECT length(added) AS size FROM pieces UNION ALL SELECT length(body) FROM bodies"
    with closing(sqlite3.connect(directory / "store.sqlite")) as connection:
        return connection.execute(f"SELECT sum(size) FROM ({sizes})").fetchone()[0]


@pytest.mark.parametrize("new_runs", [False, True], ids=["one run", "a run for each turn"])
@pytest.mark.parametrize("name", chats.CHATS)
def test_a_late_turn_costs_what_an_early_one_does(served, name, new_runs):  # noqa: F811
    directory = served.peers[BANK]
    before = stored_bytes(directory)
    turns = chats.traffic_by_turn(directory, chats.CHATS[name], TURNS, new_runs=new_runs)
    for way in ("sent", "received"):
        sizes = [getattr(one, way) for one in turns]
        assert median(sizes[-5:]) < median(sizes[4:9]) + 200
    # Whole histories would take 9 times as much as the messages.
    assert stored_bytes(directory) - before < 4 * TURNS * chats.TURN_BYTES
