"""What one step adds to each of the policy's totals, and the sums that its rules read.

Invariant: a decision has a tally for each total that counted the step or that a rule read.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from functools import partial

from fednode.admission.case import Case, builtin
from fednode.admission.engines.base import Predicate, Quantity, Verdict
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import TotalTable
from fednode.errors import BadProof
from fednode.graph import kinds
from fednode.graph.kinds import ERROR
from fednode.graph.tallies import MAX_DIGITS
from fednode.v1 import node_pb2 as pb

RULE = "total"

_LARGEST = Decimal(f"1E{MAX_DIGITS}")


class Tallying:
    def __init__(
        self,
        case: Case,
        evaluate: Callable[[Predicate], Verdict],
        compute: Callable[[Quantity], object],
    ) -> None:
        self._case = case
        self._evaluate = evaluate
        self._compute = compute
        self._read: set[str] = set()
        # By name: the amount, None if the total is not for this step, or why there is neither.
        self._added: dict[str, Decimal | Verdict | None] = {}
        self.detail = ""

    def values(self, names: Collection[str] | None) -> dict[str, int | Decimal]:
        """With this step included. None is for all of them."""
        values: dict[str, int | Decimal] = {}
        for name, total in self._case.facts.policy()[1].totals.items():
            if names is None or name in names:
                self._read.add(name)
                sum = self._case.facts.sum(self._case.core, name, partial(self.amount, total))
                values[name] = int(sum) if sum == sum.to_integral_value() else sum
        return values

    def failures(self, total: TotalTable) -> Iterator[pb.Failure]:
        if isinstance(added := self._outcome(total), Verdict):
            self.detail = self.detail or f"the total {total.name!r}: {added.detail}"
            failure = builtin(
                RULE,
                f"The total {total.name!r} cannot count this step. "
                "Its amount must be there, and be a number that is not negative.",
            )
            failure.cause = added.cause
            yield failure

    def amount(self, total: TotalTable) -> Decimal:
        added = self._outcome(total)
        return added if isinstance(added, Decimal) else Decimal(0)

    def applies(self, total: TotalTable) -> Verdict:
        if self._case.core.kind == kinds.APPROVAL:
            return Verdict(False)
        return Verdict(True) if total.when is None else self._evaluate(total.when)

    def check_cited(self, total: TotalTable) -> None:
        """For an admitted step whose amount may be withheld. Its header must still say so."""
        core, applies = self._case.core, self.applies(total)
        counted = any(one.counted for one in core.decision.tallies if one.total.name == total.name)
        if not applies.cause and applies.holds != counted:
            what = "counts toward" if counted else "cites no sum of"
            whether = "is not" if counted else "is"
            raise BadProof(f"it {what} the total {total.name!r:.100}, which {whether} for it")

    def tallies(self, counting: Collection[TotalTable]) -> Iterator[tuple[pb.Tally, Decimal]]:
        """Each with what the step adds. The facts leave `sum` to whoever commits to it."""
        counted = {one.name: one for one in counting if isinstance(self._outcome(one), Decimal)}
        for name in sorted(self._read | counted.keys()):
            tally = self._case.facts.tally(self._case.core, name)
            tally.counted = name in counted
            yield tally, self.amount(counted[name]) if tally.counted else Decimal(0)

    def _outcome(self, total: TotalTable) -> Decimal | Verdict | None:
        if total.name not in self._added:
            self._added[total.name] = self._work_out(total)
        return self._added[total.name]

    def _work_out(self, total: TotalTable) -> Decimal | Verdict | None:
        applies = self.applies(total)
        if not applies.holds:
            return applies if applies.cause else None
        if total.lack is not None:
            raise Unavailable(*total.lack)
        return Decimal(1) if total.add is None else as_amount(self._compute(total.add))


def as_amount(value: object) -> Decimal | Verdict:
    """A double counts as the digits that it prints as, so 0.1 and 0.2 make 0.3."""
    if isinstance(value, Verdict):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return Verdict(False, ERROR, "the amount is no number")
    amount = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    if not amount.is_finite():
        return Verdict(False, ERROR, "the amount is no number")
    if amount < 0:
        return Verdict(False, ERROR, "the amount is negative")
    if amount >= _LARGEST or int(amount.as_tuple().exponent) < -MAX_DIGITS:
        return Verdict(False, ERROR, f"the amount has over {MAX_DIGITS} digits beside its point")
    return amount.copy_abs()
