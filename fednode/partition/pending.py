"""Work that waits for somebody: refusals for an approver, and steps for a worker."""

from __future__ import annotations

from fednode.errors import InvalidInput
from fednode.rpc.api_values import OVERDUE, QUEUED, RUNNING, WAITING
from fednode.store.tables import backlog
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction

# A claimed step is `running` however slow it is, and never overdue.
_ROLES = {
    WAITING: backlog.WAITING,
    QUEUED: backlog.QUEUED,
    OVERDUE: backlog.QUEUED,
    RUNNING: backlog.CLAIMED,
}


def role_of(sort: str) -> str:
    if sort not in _ROLES:
        raise InvalidInput(f"{sort!r:.40} is not one of: {', '.join(_ROLES)}")
    return _ROLES[sort]


def count(tables: Tables, sort: str, overdue_before: int) -> int:
    if sort == OVERDUE:
        return tables.backlog.queued_before(overdue_before)
    return tables.backlog.depth(role_of(sort))


def enter(transaction: Transaction, role: str, entry: NodeEntry) -> None:
    core = entry.header.core
    for name in backlog.mark_names(core.partition, core.lineage, entry.position):
        transaction.mark(role, name, entry)
    for name in backlog.count_names(role, core.time):
        transaction.count(name, 1)


def leave(transaction: Transaction, role: str, entry: NodeEntry) -> None:
    core = entry.header.core
    names = backlog.mark_names(core.partition, core.lineage, entry.position)
    if transaction.marked(role, names[0]) is not None:
        for name in names:
            transaction.unmark(role, name)
        for name in backlog.count_names(role, core.time):
            transaction.count(name, -1)
