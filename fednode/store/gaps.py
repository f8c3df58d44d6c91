"""The marks that say where history may have been lost, and which runs may carry on past that."""

from __future__ import annotations

from collections.abc import Callable

from fednode.store.sql.database import Session
from fednode.store.tables.filing import prefixes_below

GAP, RESTORED, RELEASE = "gap", "restored", "released"

# The position of the node that has a role and a name, or -1.
Marked = Callable[[str, str], int]


def stored(session: Session) -> Marked:
    def marked(role: str, name: str) -> int:
        row = session.one("SELECT position FROM marks WHERE role = ? AND name = ?", (role, name))
        return -1 if row is None else int(row[0])

    return marked


def last(marked: Marked) -> int:
    return max(marked(GAP, ""), marked(RESTORED, ""))


def unreleased(marked: Marked, lineage: str) -> int:
    """The position of the last gap. -1 if there is none, or all of the lineage is released."""
    gap = last(marked)
    if gap < 0 or any(marked(RELEASE, prefix) > gap for prefix in prefixes_below("", lineage)):
        return -1
    return gap
