"""Work that waits for somebody: refusals for an approver, and steps for a worker."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import merge
from itertools import chain, groupby, product

from fednode.errors import InvalidInput
from fednode.rpc.api_values import OVERDUE, QUEUED, RUNNING, WAITING
from fednode.store.tables import backlog, facets
from fednode.store.tables.filing import MARKED_BETWEEN, name_at
from fednode.store.tables.nodes import Filter, NodeEntry, filed_spans
from fednode.store.transaction import Tables, Transaction

# A claimed step is `running` however slow it is, and never overdue.
_ROLES = {
    WAITING: backlog.WAITING,
    QUEUED: backlog.QUEUED,
    OVERDUE: backlog.QUEUED,
    RUNNING: backlog.CLAIMED,
}
_MOST_ROWS = 256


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
    for name in backlog.trait_names(core, entry.position):
        transaction.mark(backlog.BY_TRAITS + role, name, entry)
    for name in backlog.count_names(role, core.time):
        transaction.count(name, 1)


def is_in(tables: Tables, role: str, entry: NodeEntry) -> bool:
    name = name_at(backlog.only_run(entry.header.core.lineage), entry.position)
    return tables.marked(role, name) is not None


def leave(transaction: Transaction, role: str, entry: NodeEntry) -> None:
    core = entry.header.core
    if is_in(transaction, role, entry):
        transaction.unmark(role, *backlog.mark_names(core.partition, core.lineage, entry.position))
        transaction.unmark(backlog.BY_TRAITS + role, *backlog.trait_names(core, entry.position))
        for name in backlog.count_names(role, core.time):
            transaction.count(name, -1)


def filtered(select: facets.Select, role: str, wanted: Filter, start: int) -> Iterator[int]:
    """Rising positions from `start` on: all in that role that pass, and at most a few others."""
    places = [wanted.lineage or facets.EVERYWHERE]
    if wanted.lineage and not wanted.one_run:
        places.append(facets.below(wanted.lineage))
    mixes = [backlog.mix_of(*one) for one in product(places, wanted.traits.sought_as())]
    last_block = range(max(start, wanted.size - wanted.size % facets.BLOCK), wanted.size)
    for span in filter(None, chain(filed_spans(select, wanted, start), [last_block])):
        merged = merge(*(_marked_in(select, backlog.BY_TRAITS + role, mix, span) for mix in mixes))
        yield from (position for position, _ in groupby(merged))


def _marked_in(select: facets.Select, role: str, mix: str, span: range) -> Iterator[int]:
    first, limit = span.start, 2
    while True:
        rows = select(MARKED_BETWEEN, (role, name_at(mix, first), name_at(mix, span.stop), limit))
        yield from (row[0] for row in rows)
        if len(rows) < limit:
            return
        first, limit = rows[-1][0] + 1, min(2 * limit, _MOST_ROWS)
