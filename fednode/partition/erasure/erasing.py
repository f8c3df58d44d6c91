"""One erasure, from what it names to what it leaves. Only the destroying holds the writer."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from fednode.errors import FednodeError, NotFound, ObjectsAway
from fednode.graph.fields.copies import is_worth_seeking
from fednode.graph.fields.values import decode_value
from fednode.graph.refs import Ref
from fednode.partition.auth.caller import Caller
from fednode.partition.erasure import known_copies, late_results
from fednode.partition.erasure.destroying import destroy, turns
from fednode.partition.erasure.exposing_sums import ExposingSums, drop_spent
from fednode.partition.erasure.known_copies import ClosedCopy
from fednode.partition.erasure.places import SpanPart, ValuePlace, as_now, is_visible
from fednode.partition.erasure.search import Search
from fednode.partition.erasure.targets import FieldsToErase
from fednode.partition.events import Events
from fednode.rpc.api_values import FIELD, RUNNING
from fednode.store.store import Store
from fednode.store.tables.nodes import NodeEntry
from fednode.store.tables.notes import UNINDEXED
from fednode.store.transaction import Tables


@dataclass(frozen=True)
class ErasureOrder:
    target: Ref | str
    # None for every field.
    names: Sequence[str] | None
    with_copies: bool = False
    preview: bool = False
    # It is only a preview if it would erase copies or in more than one run, or close a policy.
    unconfirmed: bool = False
    # If given, nothing else is erased.
    only: Collection[ValuePlace] | None = None


@dataclass
class ErasureResult:
    """It holds nothing that the caller may not read."""

    erased: list[ValuePlace]
    remaining: list[ValuePlace]
    # The names of fields with a value too short or common to seek, but under that name in its run.
    unsought: list[str]
    # The names of the totals that lose the sums which would give an amount away.
    totals: list[str]
    # Steps that had a value and have no outcome yet, apart from those in `remaining`.
    running: list[ValuePlace]
    # Those of the places that came too late to be searched, and only may hold a value.
    late: set[ValuePlace]
    # The names of the fields whose values stand in a policy's rules, which no bundle then opens.
    in_policies: list[str]
    needs_confirmation: bool = False
    records: list[NodeEntry] = field(default_factory=list)


def erase(store: Store, events: Events, order: ErasureOrder, caller: Caller) -> ErasureResult:
    """Erasing again destroys nothing more, and reports the copies that still remain."""
    with store.reading() as tables:
        if tables.notes.has(UNINDEXED):
            store.write(known_copies.index_old)
    # Of its notes.
    name = events.random(8).hex()
    if order.preview:
        with store.reading() as tables:
            return _Plan(tables, order, caller, name).result(tables)
    with store.rewriting_bodies, _without_joins(store), store.reading() as tables:
        plan = _Plan(tables, order, caller, name)
        if order.unconfirmed and plan.is_wide:
            result = plan.result(tables)
            result.needs_confirmation = True
            return result
        records: list[NodeEntry] = []
        try:
            plan.keep_notes(tables, store.write)
            plan.sums.destroy(store, events)
            for turn in turns(tables, plan.doomed):
                records[:0] = store.write(partial(destroy, events, caller.actor, turn))
            drop_spent(store, events.clock())
            if plan.found_late(tables):
                plan.keep_notes(tables, store.write)
        except FednodeError as error:
            raise error.at("only a part is erased, so erase again") if records else error from None
        finally:
            _scrub(store)
        result = plan.result(tables)
        result.records = records
        return result


@contextmanager
def _without_joins(store: Store) -> Iterator[None]:
    """A log record that joined its span would move a value away from where it was found."""
    store.is_erasing = True
    try:
        # One may be under way.
        store.write(lambda _: None)
        yield
    finally:
        store.is_erasing = False


def _scrub(store: Store) -> None:
    try:
        store.scrub()
    except FednodeError as error:
        raise error.at(
            "the erasure is recorded, but a copy remains until you erase again"
        ) from None


class _Plan:
    def __init__(self, tables: Tables, order: ErasureOrder, caller: Caller, name: str) -> None:
        self._caller = caller
        self._reach = reach = FieldsToErase(tables, order.target, order.names, caller)
        self._earlier = known_copies.recall(tables, order.target, order.names, caller)
        taken = {one.field for one in self._earlier.erased}
        if missing := set(order.names or ()) - reach.names - taken:
            raise NotFound(
                f"{order.target} has no field {min(missing)!r}",
                remedy="Check its name. Nothing was erased.",
            )
        self._name = name
        values = {place: one for place, one in reach.fields.items() if place not in reach.common}
        self._search = Search(
            tables, values, self._earlier.values, in_inner_runs=isinstance(order.target, str)
        )
        try:
            # The second pass reads what was committed during the first.
            self._search.catch_up(tables)
            self._searched = tables.nodes.size()
            self._search.catch_up(tables)
        except ObjectsAway as error:
            raise error.at("nothing was erased, since copies could not be sought") from None
        self._were_running = [one for one in self._earlier.copies if one.where == RUNNING]
        _, self._late = late_results.since(tables, self._were_running)
        runs = reach.changed_runs
        copies = [
            one
            for one in self._copies()
            if one.where == FIELD
            # A waiting span has no ref by which it could be erased later.
            and (
                order.with_copies
                or (isinstance(one.holder, SpanPart) and one.holder.lineage in runs)
            )
            and is_visible(tables, one.holder, caller)
        ]
        listed = None if order.only is None else set(as_now(tables, order.only))
        self.doomed = [
            one
            for one in as_now(tables, chain(reach.fields, copies))
            if listed is None or one in listed
        ]
        self.sums = ExposingSums(tables, self.doomed)
        self.is_wide = bool(self.doomed) and (
            order.with_copies or len(reach.runs) > 1 or bool(self._in_policies(tables))
        )

    def found_late(self, tables: Tables) -> bool:
        """A commit may have come between the search and the write."""
        search = self._search
        before = len(search.found), len(search.in_digits)
        search.catch_up(tables)
        return before != (len(search.found), len(search.in_digits))

    def keep_notes(self, tables: Tables, write: known_copies.Write) -> None:
        """They hold what the caller may not read too, for an operator who may."""
        reach, earlier, search = self._reach, self._earlier, self._search
        gone = set(as_now(tables, self.doomed))

        def left(places: Iterable[ValuePlace]) -> list[ValuePlace]:
            return [one for one in as_now(tables, places) if one not in gone]

        copies = left(chain(reach.fields, search.found, reach.sent)) + self._running(tables)
        if self.doomed or any(one not in earlier.copies for one in copies):
            sought = set(as_now(tables, reach.fields))
            erased = {
                one: search.size if one in sought else 0
                for one in as_now(tables, self.doomed + earlier.erased)
            }
            whole = {name: left(places) for name, places in search.whole.items()}
            known_copies.keep(tables, write, self._name, erased, copies, whole)
        known_copies.close(write, [*map(ClosedCopy, copies), *search.in_digits])

    def result(self, tables: Tables) -> ErasureResult:
        reach, gone = self._reach, set(as_now(tables, self.doomed))
        running, late = late_results.since(tables, self._were_running + self._running(tables))
        known = as_now(tables, chain(reach.fields, self._copies(), reach.sent, late))
        remaining = self._visible(tables, (one for one in known if one not in gone))
        listed = {one.holder for one in remaining}
        return ErasureResult(
            self.doomed,
            remaining,
            sorted(
                {
                    one.name
                    for one in reach.fields.values()
                    if not is_worth_seeking(decode_value(one))
                }
            ),
            sorted(self.sums.totals),
            self._visible(tables, (one for one in running if one.holder not in listed)),
            {*self._late, *late} - self._search.found.keys() - reach.fields.keys(),
            self._in_policies(tables),
        )

    def _copies(self) -> Iterable[ValuePlace]:
        earlier = (one for one in self._earlier.copies if one.where != RUNNING)
        return chain(self._search.found, earlier, self._late)

    def _running(self, tables: Tables) -> list[ValuePlace]:
        own = (one for one in self._reach.fields if one not in self._reach.common)
        places = as_now(tables, chain(own, self._search.found))
        return late_results.running_among(tables, places, self._searched)

    def _in_policies(self, tables: Tables) -> list[str]:
        found = self._search.in_policies
        seen = (policy for policy in found if is_visible(tables, policy, self._caller))
        return sorted({name for policy in seen for name in found[policy]})

    def _visible(self, tables: Tables, places: Iterable[ValuePlace]) -> list[ValuePlace]:
        return [one for one in places if is_visible(tables, one.holder, self._caller)]
