"""The writer's side of totals: where each sum stands, and the new sums that a step commits to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import cast

from fednode.admission.missing_inputs import Unavailable
from fednode.admission.state import POLICY, SUM, WINDOW, sum_name, window_name
from fednode.graph.commitments import field_commitment
from fednode.graph.tallies import (
    holder_of,
    plus,
    read_sum,
    sum_field,
    sums_left_by,
    totals_in_force,
)
from fednode.graph.times import window_start
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb


def standing(transaction: Transaction, core: pb.Core, name: str) -> tuple[pb.Tally, Decimal]:
    """A tally with no sum yet, and the sum that it cites."""
    policy = cast("NodeEntry", transaction.marked(POLICY))
    total = totals_in_force(policy.header.core, policy.header.ref.id)[name]
    start = window_start(total.window, core.time)
    # A clock that went back stays in the newest window.
    if total.window and (opener := transaction.marked(WINDOW, window_name(total))):
        start = max(start, _left_by(opener, name).start)
    tally = pb.Tally(total=total, start=start)
    last = transaction.marked(SUM, sum_name(total, holder_of(total.per, core)))
    if last is None or _left_by(last, name).start != start:
        return tally, Decimal(0)
    tally.previous = last.header.ref.id
    opening = transaction.sums.of(last.position).get(name)
    if opening is None:
        raise Unavailable(f"the sum of the total {name!r} is not in the store")
    return tally, read_sum(opening)


def commit_sums(
    transaction: Transaction,
    core: pb.Core,
    amounts: Mapping[str, Decimal],
    random: Callable[[int], bytes],
) -> list[pb.Field]:
    """Completes the tallies of the step's decision. Returns their openings."""
    algorithm, openings = transaction.algorithm, []
    for tally in core.decision.tallies[:]:
        name = tally.total.name
        sum = plus(standing(transaction, core, name)[1], amounts[name])
        openings.append(sum_field(name, sum, random(algorithm.salt_size)))
        tally.sum = field_commitment(openings[-1], algorithm)
    return openings


def _left_by(entry: NodeEntry, name: str) -> pb.Tally:
    return next(one for one in sums_left_by(entry.header.core) if one.total.name == name)
