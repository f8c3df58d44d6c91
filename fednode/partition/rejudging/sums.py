"""Totals over a recorded log: a draft's, added up anew, and the stored ones, checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal

from fednode.admission.case import Case
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import TotalTable
from fednode.admission.state import SUM, WINDOW, Current, sum_name, window_name
from fednode.graph.commitments import field_commitment
from fednode.graph.hashing import algorithm_of
from fednode.graph.header import Header
from fednode.graph.tallies import holder_of, plus, read_sum, sums_left_by, totals_in_force
from fednode.graph.times import window_start
from fednode.partition.commit.running_totals import cited_sum
from fednode.partition.query import held
from fednode.store.transaction import Tables
from fednode.v1 import node_pb2 as pb


class DraftSums:
    """Each starts at zero with the log."""

    def __init__(self, totals: Mapping[str, TotalTable]) -> None:
        self._totals = totals
        # By total: the start of its newest window, and each holder's sum in it.
        self._windows: dict[str, tuple[int, dict[str, Decimal]]] = {}
        # By total and holder, the window in which an amount could not be read.
        self._unknown: dict[tuple[str, str], int] = {}

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        start, sums = self._window(core, name)
        holder = holder_of(self._totals[name].per, core)
        if self._unknown.get((name, holder)) == start:
            raise Unavailable(f"an earlier step that the total {name!r} may count cannot be judged")
        return plus(sums.get(holder, Decimal(0)), amount())

    def add(self, core: pb.Core, name: str, amount: Decimal) -> None:
        _, sums = self._windows[name] = self._window(core, name)
        holder = holder_of(self._totals[name].per, core)
        sums[holder] = plus(sums.get(holder, Decimal(0)), amount)

    def add_unjudged(self, case: Case) -> None:
        """For a step that ran, and whose verdict under the draft is not known."""
        core, tallying = case.core, Judge(case).totals
        for name, total in self._totals.items():
            try:
                self.add(core, name, tallying.amount(total))
            except Unavailable:
                self._unknown[name, holder_of(total.per, core)] = self._window(core, name)[0]

    def _window(self, core: pb.Core, name: str) -> tuple[int, dict[str, Decimal]]:
        start = window_start(self._totals[name].window, core.time)
        newest = self._windows.get(name)
        return newest if newest is not None and newest[0] >= start else (start, {})


def tally_fault(tables: Tables, node: Header, case: Case, current: Current | None) -> str:
    """What is wrong with a decision's tallies. `current` is None if nodes were left out."""
    core, tallying = case.core, Judge(case).totals
    policy = held(tables, node.local(core.decision.policy)).header
    in_force = totals_in_force(policy.core, policy.ref.id)
    openings = tables.sums.of(held(tables, node.ref).position)
    for tally in core.decision.tallies:
        name = tally.total.name
        if tally.total != in_force.get(name):
            return f"its policy has no such total as its {name!r}"
        if current is not None and (tally.start, tally.previous) != _place(
            tables, node, tally.total, current
        ):
            return f"it ignores the sum of the total {name!r} of its time"
        if (opening := openings.get(name)) is None:
            continue
        if field_commitment(opening, algorithm_of(node.ref.id)) != tally.sum:
            return f"the stored sum of the total {name!r} is not the one that it commits to"
        # An erased amount or sum leaves nothing to add.
        with suppress(Unavailable):
            amount = tallying.amount(case.facts.policy()[1].totals[name])
            before = cited_sum(tables, tally)
            if before is not None and read_sum(opening) != plus(before, amount):
                return f"its sum of the total {name!r} is not the one before plus its amount"
    return ""


def _place(tables: Tables, node: Header, total: pb.Total, current: Current) -> tuple[int, bytes]:
    """The window that the step belongs in, and the node whose sum it follows."""

    def start_of(id: bytes) -> int:
        left = sums_left_by(held(tables, node.local(id)).header.core) if id else ()
        return next((one.start for one in left if one.total.name == total.name), -1)

    newest = start_of(current.id_of(WINDOW, window_name(total)))
    start = max(window_start(total.window, node.core.time), newest)
    last = current.id_of(SUM, sum_name(total, holder_of(total.per, node.judged)))
    return start, last if start_of(last) == start else b""
