"""One step of a verified bundle, judged by an auditor's policy, one rule at a time.

Invariant: a rule passes only on inputs that the bundle shows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from fednode.admission.builtin.approvals import quorum_of
from fednode.admission.builtin.authority import is_bare_no
from fednode.admission.builtin.policy_tables import table_failures
from fednode.admission.builtin.zones import zones_left
from fednode.admission.case import Case
from fednode.admission.decide import failure_of, passages
from fednode.admission.engines.base import Predicate, Quantity, Verdict
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import ANY_ZONE, LabelTable, Policy, Rule, TotalTable
from fednode.admission.replay import CitedFacts
from fednode.admission.state import STATE, Current
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.kinds import ABSENT
from fednode.graph.refs import Ref
from fednode.proof.rerun.amounts import amount_of
from fednode.proof.rerun.bundle_inputs import BundleInputs
from fednode.proof.rerun.observed_steps import ObservedSteps
from fednode.proof.rerun.own_labels import OwnLabels
from fednode.proof.rerun.own_totals import OwnTotals, SumOrWhy, sum_or_raise
from fednode.proof.rerun.repeated_calls import UNSURE, RepeatedCalls
from fednode.v1 import node_pb2 as pb

FAILED, NOT_JUDGED, WARNED, PASSED = "failed", "not-judged", "warned", "passed"

_INHERITED = frozenset({"labels", "envelope"})
_NO_APPROVAL = "a parent that may be its approval, or that one's refusal, is not shown"
_NO_STATE = "an imported step does not show what `state` was when it ran"
_CLAIMED = "an ancestor is not shown, so its labels and its envelope are only its owner's claim"


class RuleResult(NamedTuple):
    rule: str
    result: str
    reason: str = ""
    # False if it is not even known whether the rule is for this step.
    applies: bool = True


@dataclass
class ShownContext:
    """What the bundle shows of the log before one step."""

    inputs: BundleInputs
    # None unless the partition is shown whole.
    current: Current | None
    # The nodes that lack a parent, and those that descend from one within its partition.
    cut: set[Ref]
    in_whole_run: bool
    policy: Policy
    labels: OwnLabels
    observed: ObservedSteps


def names_in(policy: Policy) -> list[str]:
    rules = (*policy.rules, *policy.gates.values(), *policy.clearances.values())
    return [
        *(rule.name for rule in rules),
        *(f"zone:{zone}" for zone in policy.fan_outs),
        *(f"total:{name}" for name in policy.totals),
        *(f"label:{label.name}" for label in policy.labels),
    ]


def case_of(header: Header, known: ShownContext) -> Case:
    return _Facts(header, known).case()


def _expressions(total: TotalTable, *, adds: bool) -> Iterator[Predicate | Quantity]:
    if total.when is not None:
        yield total.when
    if adds and total.add is not None:
        yield total.add


class _Facts(CitedFacts):
    """The owner's policy may not have read a field, so citing none does not show it unset."""

    def __init__(self, header: Header, known: ShownContext) -> None:
        super().__init__(header, known.inputs, {})
        self._current = known.current
        self._observed = known.observed
        # Only its totals are read from here. The owner's policy has other ones.
        self._own_policy = known.policy
        self.sums: dict[str, SumOrWhy] = {}

    def case(self) -> Case:
        case = super().case()
        return self._observed.as_asked(self._header, case) if case.core.observed else case

    def policy(self) -> tuple[bytes, Policy]:
        return b"", self._own_policy

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        return sum_or_raise(name, self.sums.get(name, "a refused step is in no sum"))

    def lookup(self, role: str, name: str) -> Header | None:
        if role == STATE and self.core.observed:
            raise Unavailable(_NO_STATE)
        if role == STATE and self._current is not None:
            id = self._current.id_of(STATE, name)
            return self.header(self._header.local(id)) if id else None
        cited = super().lookup(role, name)
        if role == STATE and cited is None:
            raise Unavailable(
                f"the step does not cite the governed field {name!r}, "
                "and its partition is not shown whole"
            )
        return cited

    def state_names(self) -> Iterable[str]:
        if self.core.observed:
            raise Unavailable(_NO_STATE)
        if self._current is None:
            raise Unavailable("a rule reads all of `state`, and the partition is not shown whole")
        return self._current.names(STATE)


class StepAudit:
    def __init__(self, header: Header, known: ShownContext) -> None:
        self._header = header
        self._known = known
        self._facts = _Facts(header, known)
        self._case = self._facts.case()
        self._labels = known.labels.of(header.ref)
        self._judge = Judge(known.labels.applied(header.ref, self._case))
        self._lacks_local_parent = any(
            ref.partition == header.ref.partition and known.inputs.header(ref) is None
            for ref in header.parents
        )

    def count(self, totals: OwnTotals, index: int, repeated: RepeatedCalls) -> list[RuleResult]:
        """Adds the step to each total. Call it before `checks`, whose rules read the sums."""
        results, call = [], repeated.call_of(self._header)
        for name, total in self._known.policy.totals.items():
            amount: SumOrWhy | None
            try:
                if (amount := self._amount(total)) is not None:
                    results.append(RuleResult(f"total:{name}", PASSED))
                    amount = UNSURE if repeated.is_unsure(self._header) else amount
            except Unavailable as lacking:
                amount = "what a step adds to it is not known"
                results.append(self._uncounted(total, lacking))
            self._facts.sums[name] = totals.add(index, self._case.core, name, amount, call)
        return results

    def sums_read_by(self, rules: Collection[str]) -> dict[str, Decimal]:
        """The known totals that those rules require something of, with this step counted."""
        required = (one.require for one in self._known.policy.rules if one.name in rules)
        names = {name for one in required if one is not None for name in one.reads.totals or ()}
        sums = self._facts.sums.items()
        return {name: sum for name, sum in sums if name in names and isinstance(sum, Decimal)}

    def _amount(self, total: TotalTable) -> Decimal | None:
        amount = amount_of(self._case, self._judge, total)
        if self._case.core.kind != kinds.APPROVAL:
            for read in _expressions(total, adds=amount is not None):
                self._labels.check_known(read.reads)
                self._check_not_claimed(read)
        return amount

    def _uncounted(self, total: TotalTable, lacking: Unavailable) -> RuleResult:
        name = f"total:{total.name}"
        with suppress(Unavailable):
            for read in _expressions(total, adds=True):
                self._labels.check_known(read.reads)
            for failure in self._judge.totals.failures(total):
                if failure.cause != ABSENT and not is_bare_no(self._case):
                    return RuleResult(name, FAILED, failure.reason)
        return RuleResult(name, NOT_JUDGED, str(lacking), applies=False)

    def checks(self, policy: Policy) -> Iterator[RuleResult]:
        """One for each table that is, or may be, for this step."""
        had = (one.name for one in policy.labels if self._has_already(one))
        for name in sorted(self._labels.own.union(had)):
            yield RuleResult(f"label:{name}", PASSED)
        for name, why in self._labels.undecided:
            yield RuleResult(f"label:{name}", NOT_JUDGED, why, applies=False)
        yield from self._table_checks(policy)
        for rule in policy.rules:
            if (check := self._check(rule)) is None:
                continue
            try:
                # As at the gate: a reply that only declines, and an approval in what it answers.
                if is_bare_no(self._case) or (check.result != PASSED and self._answers(rule)):
                    continue
            except Unavailable as lacking:
                if check.result in (FAILED, WARNED):
                    why = f"the rule may not be for this step, and {lacking}"
                    check = RuleResult(rule.name, NOT_JUDGED, why, applies=False)
            yield check

    def _has_already(self, label: LabelTable) -> bool:
        """The owner's policy may have the same table. It changes no result, but it did apply."""
        if label.name not in self._case.core.labels:
            return False
        with suppress(Unavailable):
            return label.when is None or self._judge.evaluate(label.when).holds
        return True

    def _may_be_approved(self, rule: Rule) -> tuple[tuple[bool, ...], str]:
        """With why, if it may be either.

        An auditor's rules have their own names, so approvals count wherever they meet the terms.
        """
        if self._case.core.kind == kinds.APPROVAL:
            return (False,), ""
        try:
            quorum = quorum_of(self._case)
        except Unavailable:
            return (False, True), _NO_APPROVAL
        if quorum is None:
            return (False, True) if self._lacks_local_parent else (False,), _NO_APPROVAL
        try:
            return (quorum.meets(rule.terms),), ""
        except Unavailable as lacking:
            return (False, True), str(lacking)

    def _table_checks(self, policy: Policy) -> Iterator[RuleResult]:
        """A file with no table of some kind has no opinion on it."""
        core, sources = self._case.core, []
        if policy.gates and core.kind == kinds.ZONE_TRANSITION:
            try:
                sources = self._zones_left()
            except Unavailable as lacking:
                yield RuleResult("builtin:gate", NOT_JUDGED, str(lacking))
        broken = list(table_failures(core, policy, sources, core.decision.siblings))
        for failure in broken:
            if failure.rule == "builtin:gate" or (
                failure.rule == "builtin:clear" and policy.clearances
            ):
                yield RuleResult(failure.rule, FAILED, failure.reason)
        yield from filter(None, map(self._check, passages(core, policy, sources)))
        zone = core.zone if core.zone in policy.fan_outs else ANY_ZONE
        if core.kind == kinds.DELEGATION and zone in policy.fan_outs:
            name = f"zone:{zone}"
            if reasons := [one.reason for one in broken if one.rule == "builtin:fan-out"]:
                yield RuleResult(name, FAILED, reasons[0])
            elif self._known.in_whole_run:
                yield RuleResult(name, PASSED)
            else:
                yield RuleResult(name, NOT_JUDGED, "the run's other delegations are not shown")

    def _zones_left(self) -> list[str]:
        if self._lacks_local_parent:
            raise Unavailable("a parent is not shown, so it may have left another zone too")
        return zones_left(self._case)

    def _answers(self, rule: Rule) -> bool:
        """An approval carries its refusal's labels, so a rule that asks for it would fail it."""
        reads = (one.reads.variables for one in (rule.when, rule.require) if one is not None)
        if self._case.core.kind != kinds.APPROVAL or not any("approved" in one for one in reads):
            return False
        refused = StepAudit(self._case.facts.header(self._header.parents[0]), self._known)
        without, granted = (refused._judge.judge(rule, approved=one) for one in (False, True))
        return granted.holds and not without.holds

    def _check(self, rule: Rule) -> RuleResult | None:
        states, why = self._may_be_approved(rule)
        checks = [self._check_as(rule, approved) for approved in states]
        if len({PASSED if one is None else one.result for one in checks}) == 1:
            return checks[0]
        return RuleResult(rule.name, NOT_JUDGED, why)

    def _check_as(self, rule: Rule, approved: bool) -> RuleResult | None:
        applies = False
        try:
            verdict = self._evaluate(rule, rule.when, approved)
            if not (verdict.holds or verdict.cause):
                self._check_not_claimed(rule.when)
                return None
            applies = True
            if verdict.holds and (verdict := self._evaluate(rule, rule.require, approved)).holds:
                self._check_not_claimed(rule.require)
                return RuleResult(rule.name, PASSED)
        except Unavailable as lacking:
            return RuleResult(rule.name, NOT_JUDGED, str(lacking), applies)
        reason = failure_of(rule, verdict).reason
        reason += f" ({verdict.detail})" if verdict.detail else ""
        return RuleResult(rule.name, WARNED if rule.warn else FAILED, reason)

    def _evaluate(self, rule: Rule, predicate: Predicate | None, approved: bool) -> Verdict:
        guesses = [] if predicate is None else list(self._labels.guesses(predicate.reads))
        alone = replace(rule, when=None, require=predicate)
        verdict = self._judge.judge(alone, approved=approved)
        for guess in guesses:
            judge = Judge(self._known.labels.applied(self._header.ref, self._case, guess))
            if judge.judge(alone, approved=approved)[:2] != verdict[:2]:
                raise self._labels.in_doubt()
        if verdict.cause == ABSENT:
            raise Unavailable(f"the rule cannot be run here: {verdict.detail}")
        return verdict

    def _check_not_claimed(self, predicate: Predicate | Quantity | None) -> None:
        """An owner's own claim can convict it, and cannot clear it."""
        is_cut = self._header.ref in self._known.cut
        if is_cut and predicate is not None and predicate.reads.variables & _INHERITED:
            raise Unavailable(_CLAIMED)
