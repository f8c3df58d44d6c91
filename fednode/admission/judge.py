"""Evaluates a policy's expressions for one step, and notes the engines that ran."""

from __future__ import annotations

from fednode.admission.builtin.totals import Tallying
from fednode.admission.case import Case
from fednode.admission.engines.base import Predicate, Quantity, Verdict
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import Rule
from fednode.admission.variables import Variables
from fednode.graph.kinds import ABSENT
from fednode.graph.limits.meter import check_time


class Judge:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._runner = _Runner(case)
        self._totals: Tallying | None = None
        self.engines = self._runner.engines

    @property
    def totals(self) -> Tallying:
        if self._totals is None:
            self._totals = Tallying(self._case, self._runner.evaluate, self._runner.compute)
        return self._totals

    def judge(self, check: Rule, *, approved: bool) -> Verdict:
        if check.lack is not None:
            if self.may_apply(check):
                raise Unavailable(*check.lack)
            return Verdict(True)
        if check.when is not None:
            applies = self._evaluate(check.when, approved)
            if applies.cause:
                return applies
            if not applies.holds:
                return Verdict(True)
        return Verdict(True) if check.require is None else self._evaluate(check.require, approved)

    def may_apply(self, check: Rule) -> bool:
        """With or without an approval, which answers rules by names that may not be shown."""
        if (when := check.when) is None:
            return True
        states = (False, True) if "approved" in when.reads.variables else (False,)
        verdicts = (self._evaluate(when, approved) for approved in states)
        return any(verdict.holds or verdict.cause for verdict in verdicts)

    def applies_only_if(self, check: Rule, *, approved: bool) -> bool:
        when = check.when
        if when is None or "approved" not in when.reads.variables:
            return False
        return self._evaluate(when, approved).holds and not self._evaluate(when, not approved).holds

    def evaluate(self, predicate: Predicate, **given: object) -> Verdict:
        """For an expression that is no rule, and so reads neither an approval nor a total."""
        return self._runner.evaluate(predicate, False, **given)

    def _evaluate(self, predicate: Predicate, approved: bool) -> Verdict:
        reads = predicate.reads
        if "totals" in reads.variables:
            return self._runner.evaluate(
                predicate, approved, totals=self.totals.values(reads.totals)
            )
        return self._runner.evaluate(predicate, approved)


class _Runner:
    """Apart from the judge, since a cycle through its totals would keep each body in memory."""

    def __init__(self, case: Case) -> None:
        self._variables = Variables(case)
        self.engines: set[str] = set()

    def compute(self, quantity: Quantity) -> object:
        check_time()
        value = quantity.compute(self._variables.read_by(quantity.reads, approved=False))
        self._note(quantity.engine)
        return value

    def evaluate(self, predicate: Predicate, approved: bool = False, /, **given: object) -> Verdict:
        check_time()
        variables = self._variables.read_by(predicate.reads, approved=approved)
        variables.update(given)
        verdict = predicate.evaluate(variables)
        if verdict.cause != ABSENT:
            self._note(predicate.engine)
        return verdict

    def _note(self, engine: str) -> None:
        if engine:
            # A verifier that rounds decimals then reports another engine, and not a lie.
            self.engines.add(engine + "+decimal" * self._variables.has_read_decimal)
