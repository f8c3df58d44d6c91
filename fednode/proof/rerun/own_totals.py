"""An auditor's own totals, added up over the steps of one log that ran.

Invariant: a rule gets a sum only if every step that could have added to it is shown and open.
"""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal

from fednode.admission.missing_inputs import UNDATED, Unavailable
from fednode.admission.policy import TotalTable
from fednode.graph.tallies import holder_of, plus
from fednode.graph.times import window_start
from fednode.proof.rerun.reach import LOST, LogReach
from fednode.v1 import node_pb2 as pb

# A sum or an amount, or why there is none.
SumOrWhy = Decimal | str


class OwnTotals:
    def __init__(
        self, tables: Mapping[str, TotalTable], reach: LogReach, *, lost_entries: bool
    ) -> None:
        self._tables = tables
        self._reach = reach
        self._lost_entries = lost_entries
        self._sums: dict[tuple[str, str, int], SumOrWhy] = {}
        self._reached: dict[str, int] = {}
        # By name and holder, the totals with a window that count a step whose time is not known.
        self._undated: set[tuple[str, str]] = set()
        # By name, holder and observed call, the most that a span of it has added.
        self._added: dict[tuple[str, str, str], Decimal] = {}

    def add(
        self, index: int, core: pb.Core, name: str, amount: SumOrWhy | None, call: str
    ) -> SumOrWhy:
        """The sum with this step included. `amount` is None if the total is not for the step."""
        total = self._tables[name]
        holder = holder_of(total.per, core)
        if total.window and core.observed and not core.time:
            if amount is not None:
                self._undated.add((name, holder))
            return UNDATED
        if core.observed and isinstance(amount, Decimal):
            before = self._added.get((name, holder, call), Decimal(0))
            self._added[name, holder, call] = most = max(amount, before)
            amount = plus(most, before.copy_negate())
        # As at the gate, a clock that went back stays in the newest window.
        start = max(window_start(total.window, core.time), self._reached.get(name, 0))
        key = name, holder, start
        sum = self._sums.get(key, Decimal(0))
        if amount is not None:
            self._reached[name] = start
            if isinstance(sum, Decimal):
                sum = plus(sum, amount) if isinstance(amount, Decimal) else amount
            self._sums[key] = sum
        if self._lost_entries:
            return LOST
        if (name, holder) in self._undated:
            return UNDATED
        if core.observed:
            # It entered the log afterwards, so no anchor dates its window.
            return self._reach.doubt(index, total.per, core.lineage, "", 0) or sum
        return self._reach.doubt(index, total.per, core.lineage, total.window, start) or sum


def sum_or_raise(name: str, sum: SumOrWhy) -> Decimal:
    if isinstance(sum, str):
        raise Unavailable(f"the total {name!r} cannot be added up: {sum}")
    return sum
