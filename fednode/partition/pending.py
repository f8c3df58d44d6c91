"""Work that waits for somebody: refusals for an approver, and steps for a worker."""

from __future__ import annotations

from fednode.admission.case import CLOSED
from fednode.errors import InvalidInput
from fednode.partition import marks
from fednode.store.nodes import chunks
from fednode.store.tables import Tables

SORTS = WAITING, QUEUED, OVERDUE, RUNNING = "waiting", "queued", "overdue", "running"

_MARKS = {
    WAITING: marks.WAITING,
    QUEUED: marks.QUEUED,
    OVERDUE: marks.QUEUED,
    RUNNING: marks.CLAIMED,
}


def pending(tables: Tables, sort: str, overdue_before: int) -> list[int]:
    """Positions, rising. A claimed step is `running` however slow it is, and never overdue."""
    if sort not in _MARKS:
        raise InvalidInput(f"{sort!r:.40} is not one of: {', '.join(_MARKS)}")
    positions = sorted(tables.nodes.marks(_MARKS[sort]).values())
    if sort in (QUEUED, RUNNING):
        return positions
    entries = (entry for chunk in chunks(positions) for entry in tables.nodes.entries(chunk))
    if sort == OVERDUE:
        return [position for position, header in entries if header.core.time < overdue_before]
    # No approval can admit a step to a run that has ended.
    return [
        position
        for position, header in entries
        if not tables.nodes.marked(CLOSED, header.core.lineage)
    ]
