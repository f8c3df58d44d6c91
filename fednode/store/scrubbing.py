"""Leaving no old value in the database's files. It may wait for readers, and commits never do.

It holds the writer only for short turns. If it is cut short, the next scrub starts again.
"""

from __future__ import annotations

import time
from bisect import bisect
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import TypeVar

from fednode.errors import StorageFailure
from fednode.store.schema import UNSCRUBBED
from fednode.store.sql.database import Database, Row, Session, placeholders
from fednode.store.tables.spans import ONE_SPAN, HeldSpans, SpanKey
from fednode.store.tables.values import APPENDED, HELD_SPANS, ValueTable
from fednode.store.transaction import Tables, Transaction
from fednode.store.writer import Writer

T = TypeVar("T")

_TURN_ROWS = 1000
# Fewer, since a span has three indexes.
_TURN_SPANS = 200
_TURN_BYTES = 2**19
_PAUSE_SECONDS = 0.05

# Only dropping goes by this key, and only in SQLite.
_NEW_SPANS = ValueTable(f"{HELD_SPANS}_new", "rowid", "proposals")
_OLD_SPANS = _NEW_SPANS._replace(name=f"{HELD_SPANS}_old")


class Scrub:
    """Nothing else may erase or move a body while it runs."""

    def __init__(self, database: Database, writer: Writer, patience: float) -> None:
        self._name = database.name
        self._files = database.files(self._between_commits)
        self._writer = writer
        self._patience = patience

    def run(self, reading: Callable[[], AbstractContextManager[Tables]]) -> None:
        flags = [UNSCRUBBED, *(table.flag for table in APPENDED)]
        with reading() as tables:
            due, *shuffled = map(tables.meta.get, flags)
        if not due:
            return
        for table, is_shuffled in zip(APPENDED, shuffled, strict=True):
            # A database that keeps old rows also keeps those of a failed write, in any table.
            if is_shuffled or not self._files.blanks_in_place:
                self._copy_anew(table)
        self._write_spans_anew()
        while self._turn(lambda tables: self._files.give_back_some(tables.session)):
            pass
        self._wait_for(self._files.try_empty_log)
        self._writer.submit(lambda tables: [*map(tables.meta.delete, flags)])

    def outlast_snapshots(self) -> None:
        """Returns once every snapshot that lacks the last commit has ended."""
        # One holds a lock on this table in PostgreSQL, and the log's old pages in SQLite.
        self._in_turns(lambda tables: self._files.try_lock(tables.session, HELD_SPANS))
        self._wait_for(self._files.try_empty_log)

    def _copy_anew(self, table: ValueTable) -> None:
        new, old = (table._replace(name=f"{table.name}_{end}") for end in ("new", "old"))
        self._drop(new)
        self._drop(old)
        self._turn(lambda tables: self._files.make_like(tables.session, table.name, new.name))

        def copy_some(transaction: Transaction) -> bool | None:
            session = transaction.session
            ((copied,),) = session.all(f"SELECT max({new.key}) FROM {new.name}")
            after = -1 if copied is None else copied
            last, is_all = _next_rows(transaction, table, after)
            rows = f"SELECT * FROM {table.name} WHERE {table.key} > ? AND {table.key} <= ?"
            session.run(f"INSERT INTO {new.name} {rows} ORDER BY {table.key}", (after, last))
            if not is_all:
                return None
            return self._try_swap(session, table.name)

        self._in_turns(copy_some)
        self._drop(old)
        self._turn(lambda tables: tables.meta.delete(table.flag))

    def _try_swap(self, session: Session, table: str) -> bool:
        # The copy too, which the database may have begun to vacuum.
        if not all(self._files.try_lock(session, one) for one in (table, f"{table}_new")):
            return False
        self._files.rename(session, table, f"{table}_old")
        self._files.rename(session, f"{table}_new", table)
        return True

    def _drop(self, table: ValueTable) -> None:
        def drop_some(transaction: Transaction) -> bool | None:
            session = transaction.session
            if not self._files.has(session, table.name):
                return True
            if not self._files.try_lock(session, table.name):
                return False
            # Such a database blanks all that it frees, which takes as long as the table is large.
            if self._files.blanks_in_place:
                last, is_all = _next_rows(transaction, table, -1)
                if not is_all:
                    session.run(f"DELETE FROM {table.name} WHERE {table.key} <= ?", (last,))
                    return None
            session.run(f"DROP TABLE {table.name}")
            return True

        self._in_turns(drop_some)

    def _write_spans_anew(self) -> None:
        self._drop(_NEW_SPANS)
        self._drop(_OLD_SPANS)
        is_done = False

        def rewrite_few(transaction: Transaction) -> bool:
            nonlocal is_done
            session = transaction.session
            is_done = _next_spans(session, ("", ""))[1]
            if not is_done:
                return True
            if not self._files.try_lock(session, HELD_SPANS):
                return False
            rows = session.all(f"SELECT * FROM {HELD_SPANS}")
            self._files.clear(session, HELD_SPANS)
            if rows:
                insert = f"INSERT INTO {HELD_SPANS} VALUES ({placeholders(len(rows[0]))})"
                session.run_many(insert, rows)
            return True

        self._in_turns(rewrite_few)
        if not is_done:
            self._copy_spans()
            self._drop(_OLD_SPANS)

    def _copy_spans(self) -> None:
        """The table stays whole and in use until its copy has caught up, and takes its place."""
        copied, caught_up = ("", ""), 0
        copy = f"INSERT INTO {_NEW_SPANS.name} SELECT * FROM {HELD_SPANS}"

        def copy_some(transaction: Transaction) -> tuple[SpanKey, int, bool | None]:
            # The writer may run this twice, so what it got through counts only once it returns.
            session = transaction.session
            for key in set(changed[caught_up:]):
                if key <= copied:
                    session.run(f"DELETE FROM {_NEW_SPANS.name} {ONE_SPAN}", key)
                    session.run(f"{copy} {ONE_SPAN}", key)
            last, is_all = _next_spans(session, copied)
            between = "WHERE (lineage, span) > (?, ?) AND (lineage, span) <= (?, ?)"
            session.run(f"{copy} {between}", (*copied, *last))
            return last, len(changed), self._try_swap(session, HELD_SPANS) if is_all else None

        def start(transaction: Transaction) -> HeldSpans:
            self._files.make_like(transaction.session, HELD_SPANS, _NEW_SPANS.name)
            return transaction.held_spans

        def attempt() -> bool:
            nonlocal copied, caught_up
            is_done = None
            while is_done is None:
                copied, caught_up, is_done = self._turn(copy_some)
            return is_done

        with self._turn(start).watching() as changed:
            self._wait_for(attempt)

    def _in_turns(self, work: Callable[[Transaction], bool | None]) -> None:
        """`work` gives None while more is to come, False if it must wait, and True at the end."""

        def attempt() -> bool:
            while (is_done := self._turn(work)) is None:
                pass
            return is_done

        self._wait_for(attempt)

    def _turn(self, work: Callable[[Transaction], T]) -> T:
        result = self._writer.submit(work)
        self._files.keep_up()
        return result

    def _between_commits(self, work: Callable[[Session], object]) -> None:
        def on_session(transaction: Transaction) -> None:
            work(transaction.session)

        self._writer.exclusively(on_session)

    def _wait_for(self, attempt: Callable[[], bool]) -> None:
        deadline = None
        while not attempt():
            deadline = deadline or time.monotonic() + self._patience
            if time.monotonic() >= deadline:
                # What is left of this scrub would wait for the same reader.
                self._patience = 0
                raise StorageFailure(
                    f"{self._name}: a reader keeps the old bytes",
                    remedy="Let any fsck, backup or other reader end, and run this again.",
                )
            time.sleep(_PAUSE_SECONDS)


def _next_rows(transaction: Transaction, table: ValueTable, after: int) -> tuple[int, bool]:
    """The last key of one turn's rows, and whether no row follows."""
    rows = transaction.session.all(
        f"SELECT {table.key}, length({table.column}) FROM {table.name} "
        f"WHERE {table.key} > ? ORDER BY {table.key} LIMIT ?",
        (after, _TURN_ROWS),
    )
    taken, is_all = _one_turn(rows, _TURN_ROWS)
    return (taken[-1][0] if taken else after), is_all


def _next_spans(session: Session, after: SpanKey) -> tuple[SpanKey, bool]:
    rows = session.all(
        f"SELECT lineage, span, size FROM {HELD_SPANS} "
        "WHERE (lineage, span) > (?, ?) ORDER BY lineage, span LIMIT ?",
        (*after, _TURN_SPANS),
    )
    taken, is_all = _one_turn(rows, _TURN_SPANS)
    return ((taken[-1][0], taken[-1][1]) if taken else after), is_all


def _one_turn(rows: list[Row], limit: int) -> tuple[list[Row], bool]:
    """Each row ends with its size."""
    taken = rows[: 1 + bisect(list(accumulate(row[-1] or 0 for row in rows)), _TURN_BYTES)]
    return taken, len(taken) == len(rows) < limit
