"""What one shown decision adds to each total of its policy, worked out again from its fields."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from fednode.admission.builtin.authority import is_bare_no
from fednode.admission.builtin.policy_labels import is_missing
from fednode.admission.case import Case
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import TotalTable
from fednode.admission.replay import CitedFacts, Inputs, PolicyCache
from fednode.errors import FednodeError
from fednode.graph.header import Header

_UNKNOWN = "the amount of a step, or whether it counts, cannot be worked out"
_CLAIMED = "it rests on labels or governed values that are not proven"


class Added(NamedTuple):
    # None if it cannot be worked out.
    amount: Decimal | None
    # Why no sum that includes it is proven.
    doubt: str = ""


def amount_of(case: Case, judge: Judge, total: TotalTable) -> Decimal | None:
    """None if the total is not for the step. Raises Unavailable if that cannot be worked out."""
    with suppress(Unavailable):
        if is_bare_no(case):
            return None
    applies = judge.totals.applies(total)
    if not (applies.holds or applies.cause) or is_bare_no(case):
        return None
    if any(True for _ in judge.totals.failures(total)):
        raise Unavailable(f"the total {total.name!r} cannot count a step")
    return judge.totals.amount(total)


def variables_read(total: TotalTable) -> set[str]:
    return {name for one in (total.when, total.add) if one for name in one.reads.variables}


def has_due_labels(
    header: Header, inputs: Inputs, policies: PolicyCache, claimed: Collection[str]
) -> bool:
    """Whether it is proven that the policy gives the step no label that it lacks."""
    try:
        facts = CitedFacts(header, inputs, policies)
        case = facts.case()
        judge = Judge(case)
        return all(
            label.name in case.core.labels
            or (
                not is_missing(case.core, label, judge).holds
                and (label.when is None or label.when.reads.variables.isdisjoint(claimed))
            )
            for label in facts.policy()[1].labels
        )
    except (Unavailable, FednodeError):
        return False


class StepAmounts:
    """`claimed` are the variables whose values are only the owner's word."""

    def __init__(
        self, header: Header, inputs: Inputs, policies: PolicyCache, claimed: Collection[str]
    ) -> None:
        self._header = header
        self._claimed = claimed
        self._tables: dict[str, TotalTable] = {}
        # The decision is then not made again either, which is reported there.
        with suppress(Unavailable, FednodeError):
            facts = CitedFacts(header, inputs, policies)
            self._case = facts.case()
            self._judge = Judge(self._case)
            self._tables = dict(facts.policy()[1].totals)

    def added(self, name: str, *, counted: bool) -> Added:
        """`counted` is what its header says. If that is false, the amount is zero in any case."""
        unknown = Added(None if counted else Decimal(0), _UNKNOWN)
        if (total := self._tables.get(name)) is None:
            return unknown
        try:
            amount = amount_of(self._case, self._judge, total)
        except (Unavailable, FednodeError):
            return unknown
        if counted != (amount is not None):
            return unknown
        doubt = "" if variables_read(total).isdisjoint(self._claimed) else _CLAIMED
        return Added(amount or Decimal(0), doubt)

    @property
    def by_other_engine(self) -> bool:
        """The decision names an engine that worked out an amount here, in other versions only."""
        ours, theirs = (
            {engine.removesuffix("+decimal") for engine in engines}
            for engines in (
                self._judge.engines if self._tables else (),
                self._header.judged.decision.engines,
            )
        )
        names = {engine.partition("/")[0] for engine in theirs}
        return any(engine.partition("/")[0] in names for engine in ours - theirs)
