"""The sums that would give an erased amount away: its own, and each later one of its series.

They go before the amount does, so that an erasure which is cut short finds them again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from sys import maxsize
from typing import TypeVar

from fednode.admission.policy import TotalTable
from fednode.admission.state import CLOSED
from fednode.graph import kinds
from fednode.graph.tallies import holder_of, tallies_of
from fednode.graph.times import window_end
from fednode.partition.commit import running_totals as running
from fednode.partition.erasure.places import ValuePlace
from fednode.partition.events import Events
from fednode.partition.totals.stored_policies import StoredPolicies
from fednode.store.schema import UNSCRUBBED
from fednode.store.store import Store
from fednode.store.tables.nodes import NodeEntry
from fednode.store.tables.sums import KeptSum
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")

_PAGE_ROWS = 500
_TURN_ROWS = 50


def adds_any(total: TotalTable | None, fields: Collection[str]) -> bool:
    """A total that cannot be compiled may read anything."""
    if total is None or total.add is None:
        return total is None and bool(fields)
    read = total.add.reads.fields
    return bool(fields) and (read is None or not read.isdisjoint(fields))


class ExposingSums:
    def __init__(self, tables: Tables, doomed: Iterable[ValuePlace]) -> None:
        self._tables = tables
        self._policies = StoredPolicies(tables)
        self._fields: dict[int, set[str]] = defaultdict(set)
        for place in doomed:
            if isinstance(place.holder, int) and place.holder >= 0:
                self._fields[place.holder].add(place.field)
        self._next = min(self._fields, default=None)
        self._exposed: dict[str, tuple[pb.Tally, str]] = {}
        # By series, the log's size as it was closed. The total needs what later steps stored.
        self._closed_from: dict[str, int] = {}
        self._to_blank: list[tuple[int, list[str]]] = []
        # The names of the totals that lose sums.
        self.totals: set[str] = set()
        self._catch_up()

    def destroy(self, store: Store, events: Events) -> None:
        """Commits go on meanwhile. Once a series is closed, they store no more of its sums."""
        if not self.totals:
            return
        for turn in _turns(self._exposed.items()):
            size = store.write(partial(_close, [one for _, one in turn], events))
            self._closed_from.update((series, size) for series, _ in turn)
        self._catch_up()
        for rows in _turns(reversed(self._to_blank)):
            store.write(partial(_blank, rows))

    def _catch_up(self) -> None:
        tables = self._tables
        while self._next is not None and (
            positions := tables.sums.positions_from(self._next, _PAGE_ROWS)
        ):
            self._next = positions[-1] + 1
            for entry in tables.nodes.entries(positions):
                self._look_at(entry)
            # A busy writer would always have one more.
            if len(positions) < _PAGE_ROWS:
                break

    def _look_at(self, entry: NodeEntry) -> None:
        core, step, names = entry.header.core, entry.header.judged, []
        for tally in tallies_of(core):
            holder = holder_of(tally.total.per, step)
            series = running.series_of(tally, holder)
            if series not in self._exposed:
                if not (tally.counted and self._loses_amount(entry, tally.total.name)):
                    continue
                # No later sum includes a refusal's amount.
                if core.kind != kinds.REFUSAL:
                    self._exposed[series] = tally, holder
            if entry.position < self._closed_from.get(series, maxsize):
                names.append(tally.total.name)
        if names:
            self._to_blank.append((entry.position, names))
            self.totals.update(names)

    def _loses_amount(self, entry: NodeEntry, name: str) -> bool:
        fields, policy = self._fields.get(entry.position), entry.header.judged.decision.policy
        return fields is not None and adds_any(self._policies.total(policy, name), fields)


def drop_spent(store: Store, now: int) -> None:
    """Blanks each kept sum that no step can need. The caller holds `rewriting_bodies`."""
    with store.reading() as tables:
        spent = _spent(tables, now)
    for numbers in _turns(spent):
        store.write(partial(_drop, numbers))


def destroy_spent(store: Store, now: int, *, waits: bool = True) -> None:
    """Also finishes what an earlier call left in the files."""
    with store.reading() as tables:
        is_due = _spent(tables, now) or (tables.meta.get(UNSCRUBBED) and tables.sums.all_kept())
    if is_due:
        with store.rewriting_bodies:
            drop_spent(store, now)
            store.scrub(waits=waits)


def _spent(tables: Tables, now: int) -> list[int]:
    # In this order, or a sum kept for a newer policy's total could pass for an old one's.
    rows, totals = tables.sums.all_kept(), running.in_force(tables)
    newest = {one.series: one.number for one in rows}
    return [
        one.number
        for one in rows
        if one.opening is not None
        and (
            one.number != newest[one.series]
            or totals.get(one.tally.total.name) != one.tally.total
            or _is_over(one.tally, now)
            or _is_of_closed_run(tables, one)
        )
    ]


def _is_over(tally: pb.Tally, now: int) -> bool:
    end = window_end(tally.total.window, tally.start)
    return end is not None and end <= now


def _is_of_closed_run(tables: Tables, kept: KeptSum) -> bool:
    if kept.tally.total.per != kinds.PER_RUN:
        return False
    run = holder_of(kinds.PER_RUN, tables.nodes.at(kept.position).header.core)
    return tables.marked(CLOSED, run) is not None


def _close(series: Sequence[tuple[pb.Tally, str]], events: Events, transaction: Transaction) -> int:
    for tally, holder in series:
        name = tally.total.name
        if last := running.last_in(transaction, tally, holder):
            value = running.sum_after(transaction, last, name).value
            running.keep(transaction, last, name, value, events.random(events.algorithm.salt_size))
            transaction.blank_sums(last.position, [name])
        else:
            # The holder has gone on to a later window.
            window = pb.Tally(total=tally.total, start=tally.start)
            transaction.sums.keep(running.series_of(tally, holder), 0, window, None)
    return transaction.frontier.size


def _blank(rows: Sequence[tuple[int, list[str]]], transaction: Transaction) -> None:
    for position, names in rows:
        transaction.blank_sums(position, names)


def _drop(numbers: Sequence[int], transaction: Transaction) -> None:
    for number in numbers:
        transaction.sums.drop(number)


def _turns(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while turn := list(islice(rest, _TURN_ROWS)):
        yield turn
