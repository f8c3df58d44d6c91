"""A numbered list of the times that an approved refusal began to wait again. No node says so."""

from __future__ import annotations

from typing import NamedTuple

from fednode.store.transaction import Tables, Transaction

# With a name: how far that reader has got. While there is none, no return is noted.
READER = "webhook progress "

_COUNT = "returns to waiting"
_ROW = "waits again "


class Return(NamedTuple):
    position: int
    time: int


def count_returns(tables: Tables) -> int:
    return int(tables.meta.get(_COUNT) or 0)


def note_return(transaction: Transaction, position: int, time: int) -> None:
    if not transaction.notes.has(READER):
        return
    number = count_returns(transaction)
    transaction.meta.set(f"{_ROW}{number}", f"{position} {time}")
    transaction.meta.set(_COUNT, str(number + 1))


def forget_returns(transaction: Transaction, numbers: range) -> None:
    transaction.notes.remove(_ROW, map(str, numbers))


def returns_in(tables: Tables, numbers: range) -> list[Return]:
    rows = tables.notes.get(_ROW, list(map(str, numbers)))
    return [Return(*map(int, rows[number].split())) for number in sorted(rows, key=int)]
