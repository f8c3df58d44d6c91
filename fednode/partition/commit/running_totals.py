"""The writer's side of totals: where each sum stands, and the new sums that a step commits to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Decimal
from shlex import quote
from typing import NamedTuple, cast

from fednode.admission.missing_inputs import Unavailable
from fednode.admission.state import POLICY, SUM, WINDOW, sum_name, window_name
from fednode.errors import Damaged
from fednode.graph.commitments import field_commitment
from fednode.graph.kinds import PER_PARTITION
from fednode.graph.tallies import (
    holder_of,
    plus,
    read_sum,
    sum_field,
    sums_left_by,
    totals_in_force,
)
from fednode.graph.times import window_start
from fednode.partition.restore import lost_sums
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb


class StoredSum(NamedTuple):
    # None if it was kept through an erasure, and has been dropped since.
    value: Decimal | None
    # Given only in a closed series, whose sums nobody may learn: what was added to the kept sum.
    added: Decimal | None = None

    @property
    def is_closed(self) -> bool:
        return self.added is not None


def in_force(tables: Tables) -> dict[str, pb.Total]:
    policy = tables.marked(POLICY)
    return {} if policy is None else totals_in_force(policy.header.core, policy.header.ref.id)


def series_of(tally: pb.Tally, holder: str) -> str:
    """The name of one holder's sums in one window."""
    return f"{sum_name(tally.total, holder)} {tally.start}"


def current_window(tables: Tables, total: pb.Total, now: int) -> pb.Tally:
    """A clock that went back stays in the newest window."""
    start = window_start(total.window, now)
    if total.window and (opener := tables.marked(WINDOW, window_name(total))):
        start = max(start, left_by(opener, total.name).start)
    return pb.Tally(total=total, start=start)


def last_in(tables: Tables, window: pb.Tally, holder: str) -> NodeEntry | None:
    """The node that left the holder's newest sum, if that lies in this window."""
    last = tables.marked(SUM, sum_name(window.total, holder))
    is_in = last is not None and left_by(last, window.total.name).start == window.start
    return last if is_in else None


def sum_after(tables: Tables, last: NodeEntry | None, name: str) -> StoredSum:
    """`last` is what `last_in` gave."""
    if last is None:
        return StoredSum(Decimal(0))
    tally, stored = left_by(last, name), tables.stored_sums(last.position).get(name, pb.Field())
    if any(stored.salt):
        return StoredSum(opened(tables, tally, stored))
    kept = tables.sums.kept(series_of(tally, holder_of(tally.total.per, last.header.core)))
    if kept is None:
        raise Damaged(f"the sum that {last.header.ref} left of the total {name!r} is missing")
    if kept.opening is None:
        return StoredSum(None, Decimal(0))
    added = read_sum(stored) if last.position > kept.position else Decimal(0)
    return StoredSum(plus(opened(tables, kept.tally, kept.opening), added), added)


def cited_sum(tables: Tables, tally: pb.Tally) -> Decimal | None:
    """The sum before this tally. None if an erasure has closed it."""
    if not tally.previous:
        return Decimal(0)
    last = tables.nodes.by_id(tally.previous)
    opening = last and tables.sums.of(last.position).get(tally.total.name)
    return None if opening is None else read_sum(opening)


def opened(tables: Tables, tally: pb.Tally, opening: pb.Field) -> Decimal:
    if field_commitment(opening, tables.algorithm) != tally.sum:
        raise Damaged(f"a stored sum of the total {tally.total.name!r} is not the committed one")
    return read_sum(opening)


def waits_for_operator(tables: Tables, window: pb.Tally, last: NodeEntry | None) -> bool:
    total = window.total
    opener = tables.marked(WINDOW, window_name(total)) if total.window else None
    if opener is not None and left_by(opener, total.name).start != window.start:
        opener = None
    return lost_sums.may_lack_steps(tables, window, opener, last)


def standing(transaction: Transaction, core: pb.Core, name: str) -> tuple[pb.Tally, Decimal]:
    """A tally with no sum yet, and the sum that it cites."""
    tally, before = _standing(transaction, core, name)
    return tally, cast("Decimal", before.value)


def _standing(transaction: Transaction, core: pb.Core, name: str) -> tuple[pb.Tally, StoredSum]:
    tally = current_window(transaction, in_force(transaction)[name], core.time)
    holder = holder_of(tally.total.per, core)
    last = last_in(transaction, tally, holder)
    if waits_for_operator(transaction, tally, last):
        why = "may have lost steps in a restore or a recovery"
        # Setting a new holder's sum would leave the next new one waiting.
        if last is None and holder:
            raise Unavailable(
                f"the total {name!r} {why}, so an operator must run `fednode total accept "
                f"{quote(name)}`, after setting each sum that is short"
            )
        raise _needs_setting(tally.total, holder, why)
    before = sum_after(transaction, last, name)
    if before.value is None:
        raise _needs_setting(tally.total, holder, "is back in a window whose sum has been erased")
    tally.previous = b"" if last is None else last.header.ref.id
    return tally, before


def _needs_setting(total: pb.Total, holder: str, why: str) -> Unavailable:
    name, whose = total.name, "" if total.per == PER_PARTITION else f" --for {quote(holder)}"
    command = f"fednode total set {quote(name)} VALUE{whose}"
    return Unavailable(f"the total {name!r} {why}, so an operator must run `{command}`")


def commit_sums(
    transaction: Transaction,
    core: pb.Core,
    amounts: Mapping[str, Decimal],
    random: Callable[[int], bytes],
    *,
    is_admitted: bool,
) -> list[pb.Field]:
    """Completes the tallies of the step's decision. Returns what to store for each."""
    algorithm, stored = transaction.algorithm, []
    for tally in core.decision.tallies[:]:
        name = tally.total.name
        value, added = _standing(transaction, core, name)[1]
        sum = plus(cast("Decimal", value), amounts[name])
        opening = sum_field(name, sum, random(algorithm.salt_size))
        tally.sum = field_commitment(opening, algorithm)
        if added is None:
            stored.append(opening)
        elif is_admitted and tally.counted:
            stored.append(sum_field(name, plus(added, amounts[name]), b""))
        else:
            stored.append(pb.Field(name=name))
    return stored


def keep(
    transaction: Transaction, last: NodeEntry, name: str, value: Decimal | None, salt: bytes
) -> None:
    """Closes the series that `last` ends, which goes on from `value`."""
    left = left_by(last, name)
    tally, opening = pb.Tally(total=left.total, start=left.start), None
    if value is not None:
        opening = sum_field(name, value, salt)
        tally.sum = field_commitment(opening, transaction.algorithm)
    series = series_of(tally, holder_of(tally.total.per, last.header.core))
    transaction.sums.keep(series, last.position, tally, opening)


def left_by(entry: NodeEntry, name: str) -> pb.Tally:
    return next(one for one in sums_left_by(entry.header.core) if one.total.name == name)
