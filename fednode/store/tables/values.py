"""The tables that hold field values, and how a value is taken out of one.

Invariant: a row that holds a value is appended, and then never changes its size. SQLite leaves
a copy behind whenever it moves a row, which it does to make room for another. So an erasure blanks
the row where it lies, and appends what is left of the body as a revision. Whatever breaks this
calls `flag_shuffled`, and the next scrub copies the table anew.
"""

from __future__ import annotations

from typing import NamedTuple

from fednode.store.schema import UNSCRUBBED, Meta
from fednode.store.sql.database import Session


class ValueTable(NamedTuple):
    name: str
    # It only rises.
    key: str
    column: str

    @property
    def flag(self) -> str:
        """In `meta` from when its rows may have moved until it is copied anew."""
        return f"{UNSCRUBBED} {self.name}"


BODIES = ValueTable("bodies", "position", "body")
MESSAGES = ValueTable("foreign_nodes", "number", "body")
REVISIONS = ValueTable("revisions", "revision", "revised")
SUMS = ValueTable("sums", "position", "openings")
KEPT_SUMS = ValueTable("kept_sums", "number", "kept")
PIECES = ValueTable("pieces", "number", "added")
APPENDED = (BODIES, MESSAGES, REVISIONS, SUMS, KEPT_SUMS, PIECES)
# Its rows come and go, so every scrub writes it anew.
HELD_SPANS = "held_spans"


def with_revision(position: str) -> str:
    """A join after which `coalesce(revised, body)` is the body as it now is."""
    # Without the sum, PostgreSQL may read all revisions from the newest back, for each body.
    newest = f"SELECT max(revision + 0) FROM revisions WHERE node = {position}"
    return f"LEFT JOIN revisions ON revision = ({newest})"


def revise(session: Session, position: int, stored: bytes) -> None:
    """`position` is negative for a foreign node."""
    table, key = _rows_of(session, position)[-1]
    where = f"WHERE {table.key} = ?"
    ((size,),) = session.all(f"SELECT length({table.column}) FROM {table.name} {where}", (key,))
    session.run(f"UPDATE {table.name} SET {table.column} = ? {where}", (bytes(size), key))
    ((last,),) = session.all("SELECT max(revision) FROM revisions")
    session.run("INSERT INTO revisions VALUES (?, ?, ?)", ((last or 0) + 1, position, stored))
    Meta(session).set(UNSCRUBBED, "yes")


def shrink(session: Session, bodies: dict[int, bytes]) -> None:
    """For this partition's bodies that now lie elsewhere."""
    sql = "UPDATE bodies SET body = ? WHERE position = ?"
    session.run_many(sql, [(stored, position) for position, stored in bodies.items()])
    session.run_many("DELETE FROM revisions WHERE node = ?", [(one,) for one in bodies])
    flag_shuffled(session, BODIES, REVISIONS)


def is_blank_where_revised(session: Session, position: int) -> bool:
    return not any(
        any(row[0])
        for table, key in _rows_of(session, position)[:-1]
        for row in session.all(
            f"SELECT {table.column} FROM {table.name} WHERE {table.key} = ?", (key,)
        )
    )


def flag_shuffled(session: Session, *tables: ValueTable) -> None:
    meta = Meta(session)
    meta.set(UNSCRUBBED, "yes")
    for table in tables:
        meta.set(table.flag, "shuffled")


def _rows_of(session: Session, position: int) -> list[tuple[ValueTable, int]]:
    """Oldest first."""
    sql = "SELECT revision FROM revisions WHERE node = ? ORDER BY revision"
    revisions = [(REVISIONS, row[0]) for row in session.all(sql, (position,))]
    return [(BODIES if position >= 0 else MESSAGES, abs(position)), *revisions]
