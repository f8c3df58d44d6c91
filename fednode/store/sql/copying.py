"""Copying every table from one database to another, of either sort."""

from __future__ import annotations

from collections.abc import Iterable

from fednode.store.schema import TABLE_NAMES, Meta
from fednode.store.sql.database import Row, Session, placeholders
from fednode.store.tables.values import APPENDED

# Rows that hold values must only ever be appended.
_ORDERS = {table.name: f"ORDER BY {table.key}" for table in APPENDED}
_BATCH_ROWS = 2000
_BATCH_BYTES = 8 * 2**20


def copy_tables(source: Session, target: Session) -> None:
    """Inside the caller's transaction. It replaces all that `target` held."""
    # The count only rises, or an earlier writer of the target could take itself for the last.
    opened = Meta(target).get("opened") or "0"
    for table in TABLE_NAMES:
        target.run(f"DELETE FROM {table}")
        with source.scan(f"SELECT * FROM {table} {_ORDERS.get(table, '')}") as rows:
            insert_rows(target, table, rows)
    Meta(target).set("opened", opened)


def insert_rows(target: Session, table: str, rows: Iterable[Row]) -> None:
    """It holds only a few in memory."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(len(value) for value in row if isinstance(value, bytes))
        if len(batch) >= _BATCH_ROWS or size >= _BATCH_BYTES:
            _insert(target, table, batch)
            batch, size = [], 0
    _insert(target, table, batch)


def _insert(target: Session, table: str, rows: list[Row]) -> None:
    if rows:
        target.run_many(f"INSERT INTO {table} VALUES ({placeholders(len(rows[0]))})", rows)
