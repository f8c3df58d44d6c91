"""Each stored sum must be the committed one, and follow from the one before."""

from __future__ import annotations

from decimal import Decimal
from typing import NamedTuple

from fednode.admission.builtin.totals import as_amount
from fednode.admission.policy import TotalTable
from fednode.admission.state import sum_name
from fednode.graph import kinds
from fednode.graph.fields.values import decode_fields
from fednode.graph.tallies import holder_of, plus, read_sum, tallies_of
from fednode.partition.commit.running_totals import opened, series_of
from fednode.partition.erasure.exposing_sums import adds_any
from fednode.partition.fsck.report import require
from fednode.partition.totals.stored_policies import StoredPolicies
from fednode.store.tables.nodes import NodeEntry
from fednode.store.tables.sums import is_blank
from fednode.store.transaction import Tables
from fednode.v1 import node_pb2 as pb


class _Left(NamedTuple):
    id: bytes
    position: int
    start: int
    # As it is stored. None if it is blank or damaged.
    value: Decimal | None
    # The series has an amount that is erased.
    is_exposed: bool = False


_NOTHING = _Left(b"", -1, 0, Decimal(0))


class ExpectedSums:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._policies = StoredPolicies(tables)
        self._last: dict[str, _Left] = {}
        self.rows = 0

    def add(self, entry: NodeEntry) -> None:
        core, step = entry.header.core, entry.header.judged
        if not (tallies := tallies_of(core)):
            return
        self.rows += 1
        befores = []
        # First, so that one fault is not blamed on every later step too.
        for tally in tallies:
            slot = sum_name(tally.total, holder_of(tally.total.per, step))
            before = self._last.get(slot, _NOTHING)
            befores.append((slot, before if before.start == tally.start else _NOTHING))
            if tally.counted and core.kind != kinds.REFUSAL:
                self._last[slot] = _Left(entry.header.ref.id, entry.position, tally.start, None)
        stored = self._tables.sums.stored(entry.position)
        require(list(stored) == [one.total.name for one in tallies], "its sums are missing")
        for tally, (slot, before) in zip(tallies, befores, strict=True):
            value, is_exposed = self._check(entry, tally, stored[tally.total.name], before)
            if tally.counted and core.kind != kinds.REFUSAL:
                self._last[slot] = self._last[slot]._replace(value=value, is_exposed=is_exposed)

    def finish(self) -> None:
        for kept in self._tables.sums.all_kept():
            if kept.opening is not None:
                opened(self._tables, kept.tally, kept.opening)

    def _check(
        self, entry: NodeEntry, tally: pb.Tally, stored: pb.Field, before: _Left
    ) -> tuple[Decimal | None, bool]:
        step, tables = entry.header.judged, self._tables
        its = f"its sum of the total {tally.total.name!r:.100}"
        require(tally.previous == before.id, f"{its} does not cite the one before")
        amount, is_erased = self._amount(entry, tally)
        is_exposed = is_erased or before.is_exposed
        earlier = before.value
        if any(stored.salt):
            require(not is_exposed, f"{its} gives an erased amount away")
            value = opened(tables, tally, stored)
        elif entry.header.core.kind == kinds.REFUSAL and is_blank(stored):
            return None, is_exposed
        else:
            kept = tables.sums.kept(series_of(tally, holder_of(tally.total.per, step)))
            require(kept is not None, f"{its} is gone, and no erasure took it")
            is_needed = kept is not None and tally.counted and entry.position > kept.position > 0
            if is_blank(stored):
                require(not is_needed, f"{its} is gone, and no erasure took it")
                return None, is_exposed
            require(not is_erased, f"{its} gives an erased amount away")
            value = read_sum(stored)
            if kept is not None and before.position == kept.position:
                earlier = Decimal(0)
            elif not is_needed:
                return value, is_exposed
        if earlier is not None and step.kind != kinds.TOTAL:
            adds_up = value >= earlier if amount is None else value == plus(earlier, amount)
            require(adds_up, f"{its} does not add up")
        return value, is_exposed

    def _amount(self, entry: NodeEntry, tally: pb.Tally) -> tuple[Decimal | None, bool]:
        """If the fields at hand give it, and whether it is erased."""
        step = entry.header.judged
        if step.kind == kinds.TOTAL or not tally.counted:
            return Decimal(0), False
        total = self._policies.total(step.decision.policy, tally.total.name)
        if total is not None and total.add is None:
            return Decimal(1), False
        if total is None or self._tables.extents.of(entry.position):
            return None, False
        body = self._tables.nodes.body(entry)
        if adds_any(total, [one.name for one in body.fields if one.commitment]):
            return None, True
        return _from_fields(total, body), False


def _from_fields(total: TotalTable, body: pb.Body) -> Decimal | None:
    if total.add is None or total.add.reads.variables - {"fields"}:
        return None
    amount = as_amount(total.add.compute({"fields": decode_fields(body.fields, Decimal)}))
    return amount if isinstance(amount, Decimal) else None
