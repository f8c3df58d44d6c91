"""An operator's word on a total, which is on the record, and the list of sums to base it on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from shlex import quote
from sys import maxsize

from fednode.admission.builtin.totals import as_amount
from fednode.admission.state import SUM, sum_name
from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.commitments import field_commitment
from fednode.graph.names import check_name, is_reserved, is_under
from fednode.graph.tallies import sum_field, sum_text
from fednode.graph.times import window_end
from fednode.graph.user_input import typed_lineage
from fednode.partition.auth.caller import Caller
from fednode.partition.commit import running_totals as running
from fednode.partition.events import Events
from fednode.partition.restore import lost_sums
from fednode.partition.restore.unconfirmed import UNRECORDED
from fednode.partition.totals.holders import holders_in
from fednode.partition.totals.readers import may_read_sum
from fednode.store.store import Store
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.text import choices
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


def set_total(
    store: Store, events: Events, request: api.SetTotalRequest, actor: str
) -> tuple[NodeEntry, bool]:
    """With whether the total has never had a sum for that holder."""
    if request.accept and (request.value or request.holder):
        raise InvalidInput("accepting a total takes no value, and is for all its holders")
    value = None if request.accept else _value(request.value)

    def record(transaction: Transaction) -> tuple[NodeEntry, bool]:
        now, name = events.clock(), request.name
        # The node's time must be the one that chose its window.
        at_now = replace(events, clock=lambda: now)
        tally = running.current_window(transaction, _named(transaction, name), now)
        if value is None:
            setting = pb.TotalSetting(tally=tally)
            entry = at_now.append(transaction, _core(setting, actor))
            lost_sums.leave_marks(transaction, entry)
            return entry, False
        holder = _holder(transaction.partition, tally.total, request)
        is_new = bool(holder) and transaction.marked(SUM, sum_name(tally.total, holder)) is None
        if last := running.last_in(transaction, tally, holder):
            tally.previous = last.header.ref.id
        opening = sum_field(name, value, events.random(events.algorithm.salt_size))
        tally.counted, tally.sum = True, field_commitment(opening, events.algorithm)
        entry = at_now.append(
            transaction, _core(pb.TotalSetting(tally=tally, holder=holder), actor)
        )
        # The true sum would give an erased amount away, whoever worked it out.
        if transaction.sums.kept(running.series_of(tally, holder)):
            running.keep(transaction, entry, name, value, events.random(len(opening.salt)))
            opening = pb.Field(name=name)
        transaction.add_sums(entry.position, [opening])
        return entry, is_new

    return store.write(record)


def waiting_totals(tables: Tables, now: int) -> list[str]:
    """Those that refuse some holder's steps until an operator has spoken."""
    return [
        name
        for name, total in running.in_force(tables).items()
        if _waits(tables, running.current_window(tables, total, now), None)
    ]


def advice_on(name: str) -> str:
    return (
        f"The total {name!r} may have lost steps in a restore or a recovery, and refuses those "
        f"that need it. Check `fednode total list`, then run `fednode total set {quote(name)} "
        f"VALUE` or `fednode total accept {quote(name)}`."
    )


def list_totals(
    store: Store, request: api.ListTotalsRequest, caller: Caller, now: int
) -> Iterator[list[api.TotalSum]]:
    """First a row for each total, then one for each actor or run that has a sum in its window."""
    name, limit = request.name, request.limit if request.HasField("limit") else maxsize
    if "\0" in request.start:
        raise InvalidInput("no actor or run has a NUL in its name")
    with store.reading() as tables:
        totals = [_named(tables, name)] if name else running.in_force(tables).values()
        windows = [running.current_window(tables, one, now) for one in totals]
        rows = [_row(tables, window, None, caller) for window in windows]
    yield rows
    for window in windows:
        for holders in holders_in(store, window, caller, request.start, limit):
            with store.reading() as tables:
                rows = [_row(tables, window, holder, caller) for holder in holders]
            yield rows


def described(window: pb.Tally) -> api.TotalSum:
    total = window.total
    ends = window_end(total.window, window.start)
    return api.TotalSum(name=total.name, per=total.per, window=total.window, ends=ends)


def _row(tables: Tables, window: pb.Tally, holder: str | None, caller: Caller) -> api.TotalSum:
    """With no holder, it is about the whole total."""
    row, total = described(window), window.total
    row.holder, row.waits = holder or "", _waits(tables, window, holder)
    has_sum = holder is not None or total.per == kinds.PER_PARTITION
    if has_sum and may_read_sum(caller, tables.partition, total.per, row.holder):
        last = running.last_in(tables, window, row.holder)
        stored = running.sum_after(tables, last, total.name)
        row.erased = stored.is_closed
        if stored.value is not None and not stored.is_closed:
            row.sum = sum_text(stored.value)
    return row


def _waits(tables: Tables, window: pb.Tally, holder: str | None) -> bool:
    has_sum = holder is not None or window.total.per == kinds.PER_PARTITION
    last = running.last_in(tables, window, holder or "") if has_sum else None
    # The first write will record the gap, inside this window.
    return bool(tables.meta.get(UNRECORDED)) or running.waits_for_operator(tables, window, last)


def _named(tables: Tables, name: str) -> pb.Total:
    totals = running.in_force(tables)
    if name not in totals:
        raise NotFound(
            f"the policy in force has no total {name!r:.100}",
            remedy=choices(name, totals) if totals else "Set a policy that has it first.",
        )
    return totals[name]


def _holder(partition: str, total: pb.Total, request: api.SetTotalRequest) -> str:
    given = request.holder
    if total.per == kinds.PER_ACTOR and request.HasField("holder"):
        return given and check_name("actor", given)
    if bool(given) == (total.per == kinds.PER_PARTITION):
        raise InvalidInput(
            f"the total {total.name!r} has a sum per {total.per}",
            remedy="Leave out --for." if given else f"Name the {total.per} with --for.",
        )
    if not given:
        return ""
    lineage = typed_lineage(given)
    if not is_under(lineage, partition) or is_reserved(lineage):
        raise InvalidInput(f"{lineage} cannot be a run of {partition}")
    return lineage


def _value(text: str) -> Decimal:
    try:
        value = as_amount(Decimal(text))
    except InvalidOperation:
        value = None
    if not isinstance(value, Decimal):
        raise InvalidInput(f"a total is set to a number that is not negative, not {text!r:.40}")
    return value


def _core(setting: pb.TotalSetting, actor: str) -> pb.Core:
    return pb.Core(kind=kinds.TOTAL, name=setting.tally.total.name, actor=actor, total=setting)
