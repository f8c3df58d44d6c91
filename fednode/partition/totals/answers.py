"""What a refused caller is told of the totals, as they stood at the refusal. None is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from math import ceil, floor
from typing import Any

from fednode.admission.engines.cel.engine import compile_cel
from fednode.admission.engines.cel.total_limits import limits_in
from fednode.admission.engines.languages import CEL, DEFAULT_LANGUAGE
from fednode.graph import kinds
from fednode.graph.tallies import MAX_DIGITS, holder_of, plus, sum_text, tallies_of
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.commit import Receipt
from fednode.partition.commit.running_totals import cited_sum
from fednode.partition.totals.readers import may_read_sum
from fednode.partition.totals.settings import described
from fednode.partition.totals.stored_policies import StoredPolicies
from fednode.store.store import Store
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


def tell_totals(
    store: Store, receipts: Sequence[Receipt], reply: api.CommitResponse, caller: Caller
) -> None:
    refusals = {
        index: one.entry
        for index, one in enumerate(receipts)
        if one.entry.header.core.kind == kinds.REFUSAL and tallies_of(one.entry.header.core)
    }
    if refusals:
        with store.reading() as tables:
            telling = _Telling(tables, caller)
            for index, refusal in refusals.items():
                telling.add_to(reply.receipts[index], refusal)


def tell_again(
    tables: Tables, refusal: NodeEntry, reply: api.ReadStandingResponse, caller: Caller
) -> None:
    if tallies_of(refusal.header.core):
        receipt = api.Receipt()
        _Telling(tables, caller).add_to(receipt, refusal)
        reply.totals.extend(receipt.totals)
        reply.totals_read.extend(receipt.totals_read)


class _Telling:
    def __init__(self, tables: Tables, caller: Caller) -> None:
        self._tables = tables
        self._caller = caller
        self._policies = StoredPolicies(tables)

    def add_to(self, receipt: api.Receipt, refusal: NodeEntry) -> None:
        record = refusal.header.core.refusal
        step, decision = record.candidate, record.candidate.decision
        rules = [(one, self._policies.rule(decision.policy, one.rule)) for one in record.failures]
        openings = self._tables.sums.of(refusal.position)
        for tally in decision.tallies:
            total = tally.total
            if any(_may_read_totals(one.rule, rule, total.name) for one, rule in rules):
                receipt.totals_read.append(total.name)
            holder = holder_of(total.per, step)
            if not may_read_sum(self._caller, self._tables.partition, total.per, holder):
                continue
            told = described(tally)
            before = cited_sum(self._tables, tally) if total.name in openings else None
            told.holder, told.erased = holder, before is None
            if before is not None:
                told.sum = sum_text(before)
                limit = self._limit(decision, total.name, [rule for _, rule in rules if rule])
                if limit is not None:
                    told.left = sum_text(plus(max(limit, before), before.copy_negate()))
            receipt.totals.append(told)
        # An engine's words may quote any sum that it read.
        if any(_may_read_totals(one.rule, rule) for one, rule in rules if one.cause):
            if sum(one.HasField("sum") for one in receipt.totals) == len(decision.tallies):
                receipt.totals[0].detail = receipt.detail
            receipt.detail = ""

    def _limit(
        self, decision: pb.Decision, name: str, failed: Sequence[Mapping[str, Any]]
    ) -> Decimal | None:
        found = (
            limits_in(rule.get("when", ""), rule["require"] if _is_cel(rule) else "").get(name)
            for rule in failed
        )
        limit = min(filter(None, found), default=None)
        if limit is None or not -MAX_DIGITS < limit.value.adjusted() < MAX_DIGITS:
            return None
        total = self._policies.total(decision.policy, name)
        if total is not None and total.add is None:
            return Decimal(floor(limit.value) if limit.is_inclusive else ceil(limit.value) - 1)
        return limit.value


def _is_cel(rule: Mapping[str, Any]) -> bool:
    return bool(rule.get("language", DEFAULT_LANGUAGE) == CEL)


def _may_read_totals(name: str, rule: Mapping[str, Any] | None, total: str = "") -> bool:
    """Any of them, unless one is named."""
    if rule is None:
        return name.startswith(("gate:", "clear:"))
    reads = (compile_cel(rule[key]).reads for key in ("when", "require") if key in rule)
    return not _is_cel(rule) or any(
        "totals" in one.variables and (not total or one.totals is None or total in one.totals)
        for one in reads
    )
