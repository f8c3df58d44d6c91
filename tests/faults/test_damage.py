"""A flipped bit is never signed."""

import sqlite3
from contextlib import closing

import pytest

import fednode
from fednode.errors import Damaged
from fednode.peer.directory import init_directory
from tests.support.peers import BANK

STEP = fednode.Proposal("tool", f"{BANK}/run", "pay")


def flip(folder, table, column, where):
    with closing(sqlite3.connect(folder / "store.sqlite")) as database, database:
        ((stored,),) = database.execute(f"SELECT {column} FROM {table} WHERE {where}")
        flipped = stored[:-1] + bytes([stored[-1] ^ 1])
        database.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", (flipped,))


@pytest.mark.parametrize(
    ("table", "column", "where"),
    [
        ("tree", "hash", "place = 32 * 64 + 5"),
        ("tree", "hash", "place = 48 * 64 + 4"),
        ("nodes", "header", "position = 45"),
    ],
)
def test_damage_under_or_after_an_anchor_stops_the_next(tmp_path, table, column, where):
    init_directory(tmp_path, BANK)
    with fednode.open(tmp_path) as bank:
        bank.commit_many([STEP] * 40)
        bank.anchor()
        bank.commit_many([STEP] * 10)
    flip(tmp_path, table, column, where)
    with pytest.raises(Damaged), fednode.open(tmp_path) as bank:
        bank.anchor()
