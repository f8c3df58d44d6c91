"""Who has a sum of a total in its current window, in the order of their names."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.state import SUM, sum_name
from fednode.graph import kinds
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.running_totals import last_in
from fednode.partition.totals.readers import may_read_sum
from fednode.store.store import Store
from fednode.store.tables.nodes import Filter, candidates
from fednode.v1 import node_pb2 as pb

# A holder keeps the mark of an earlier window. The database passes over those, so none is parsed.
_MARKED_SINCE = (
    "SELECT name FROM marks WHERE role = ? AND name >= ? AND name < ? AND position + 0 >= ? "
    "ORDER BY name LIMIT ?"
)
_A_PAGE = 256


def holders_in(
    store: Store, window: pb.Tally, caller: Caller, start: str, limit: int
) -> Iterator[list[str]]:
    """Pages of those whose sums the caller may read, from the name `start` on."""
    prefix = sum_name(window.total, "")
    with store.reading() as tables:
        spans = _spans(window.total, caller, tables.partition)
        # Whatever the clock did later, the node that opened the window has a time within it.
        since = Filter(tables.nodes.size(), since=window.start)
        first = next(candidates(tables.session.all, since, 0), None) if spans and limit else None
    for low, high in spans if first is not None else ():
        name = max(low, prefix + start)
        while limit:
            wanted = min(limit, _A_PAGE)
            with store.reading() as tables:
                rows = tables.session.all(_MARKED_SINCE, (SUM, name, high, first, wanted))
                marked = (row[0].removeprefix(prefix) for row in rows)
                holders = [one for one in marked if last_in(tables, window, one)]
            limit -= len(holders)
            yield holders
            if len(rows) < wanted:
                break
            name = _next_after(rows[-1][0])


def _spans(total: pb.Total, caller: Caller, partition: str) -> list[tuple[str, str]]:
    """Of the marks' names."""
    if total.per == kinds.PER_RUN and caller.lineage:
        own = sum_name(total, caller.lineage)
        # "0" is the character after "/", and "!" the one after the space that ends a total's part.
        return [(own, _next_after(own)), (f"{own}/", f"{own}0")]
    prefix = sum_name(total, "")
    is_open = total.per != kinds.PER_PARTITION and may_read_sum(caller, partition, total.per, "")
    return [(prefix, f"{prefix[:-1]}!")] if is_open else []


def _next_after(name: str) -> str:
    """No name holds a NUL."""
    return f"{name}\1"
