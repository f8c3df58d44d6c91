"""A stored decision whose inputs are not all there, judged one rule at a time.

Invariant: what one rule lacks hides neither the breach of another rule, nor what that one lacks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from fednode.admission.builtin.approvals import (
    approval_failures,
    approver_failures,
    closed_terms,
    quorum_of,
)
from fednode.admission.builtin.authority import authority_failures, declines, is_bare_no
from fednode.admission.builtin.bindings import breaches
from fednode.admission.builtin.mutations import mutation_failures
from fednode.admission.builtin.policy_labels import label_failures
from fednode.admission.builtin.policy_tables import table_failures
from fednode.admission.builtin.quorum import Quorum
from fednode.admission.builtin.zones import zone_failures, zones_left
from fednode.admission.case import Case, builtin
from fednode.admission.decide import (
    answered_by,
    answers_breach,
    failure_of,
    own_rule,
    passages,
    rules_for,
)
from fednode.admission.engines.base import Reads, Verdict
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Lack, Needs, Unavailable
from fednode.admission.policy import Policy, Rule
from fednode.admission.state import CLOSED, REVOCATION, STATE
from fednode.graph import kinds
from fednode.graph.header import under_of
from fednode.graph.kinds import ABSENT
from fednode.graph.names import delegated_lineage
from fednode.v1 import node_pb2 as pb

_NO_APPROVAL = Lack("the approval that it needed, or that one's refusal, is absent", Needs.APPROVAL)


class PartialReplay:
    def __init__(self, case: Case, *, refused: bool) -> None:
        self.lacks: list[Lack] = []
        # Of the rules that could be judged. A refusal is not held to the built-in ones.
        self.failures: list[pb.Failure] = []
        self.warned: set[str] = set()
        self.passed: set[str] = set()
        self.judge = Judge(case)
        self._case = case
        self._refused = refused
        self._sources = zones_surely_left(case)
        self._lacks_local_parent = case.lacks_local_parent()
        # With no quorum, it may not be known whether the step is a retry.
        self._quorum, self._may_be_retry = self._as_retry()
        if not refused:
            self._judge_built_in()
        with self._trying():
            self._judge_policy(case.facts.policy()[1])
        if case.core.predicate:
            with self._trying():
                self._judge_rule(own_rule(case))
        if case.core.kind != kinds.APPROVAL:
            with self._trying():
                self._judge_binding()
        if self._quorum is not None:
            self.judge.engines |= self._quorum.engines

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as lacking:
            self.lacks.append(lacking.lack)

    def _collect(self, failures: Iterable[pb.Failure]) -> None:
        with self._trying():
            for failure in failures:
                if not self._refused:
                    self.failures.append(failure)

    def _as_retry(self) -> tuple[Quorum | None, bool]:
        if self._case.core.kind == kinds.APPROVAL:
            return None, False
        try:
            quorum = quorum_of(self._case)
        except Unavailable:
            return None, True
        return quorum, quorum is None and self._lacks_local_parent

    def _judge_built_in(self) -> None:
        case, core = self._case, self._case.core
        self._collect(_cited_failures(case))
        # A parent that is absent can only add a zone, which only these two kinds may cross.
        crosses = core.kind in (kinds.ZONE_TRANSITION, kinds.APPROVAL)
        if not (crosses and self._lacks_local_parent):
            self._collect(zone_failures(case))
        elif core.kind == kinds.ZONE_TRANSITION:
            self._collect(zone_failures(replace(case, parents=[])))
        self._collect(authority_failures(case) if case.claim is None else _terms_failures(case))
        if core.kind == kinds.MUTATION:
            self._collect(mutation_failures(case, core.decision.policy))
        if core.kind == kinds.APPROVAL and case.claim is None:
            self._collect(approval_failures(case))

    def _judge_policy(self, policy: Policy) -> None:
        core = self._case.core
        self._collect(table_failures(core, policy, self._sources, core.decision.siblings))
        if core.kind == kinds.APPROVAL and self._case.claim is None:
            self._collect(approver_failures(self._case, policy, self.judge.engines))
        with self._trying():
            if (policy.labels or policy.totals) and not is_bare_no(self._case):
                self._judge_labels_and_totals(policy)
        for rule in _applicable(self._case, policy, self._sources):
            with self._trying():
                self._judge_rule(rule)
        if _meets_rules(self._case) and not is_bare_no(self._case):
            self.passed |= policy.index.left_out(core, self._case.body, answered_by(self._case))

    def _judge_labels_and_totals(self, policy: Policy) -> None:
        for label in policy.labels:
            self._collect(label_failures(self._case, label, self.judge))
        for total in policy.totals.values():
            if not self._refused:
                with self._trying():
                    self.judge.totals.check_cited(total)
            self._collect(self.judge.totals.failures(total))

    def _approved_in(self, rule: Rule) -> tuple[tuple[bool, ...], Lack]:
        """What `approved` may have been, and what would tell if there are two answers."""
        if self._quorum is None:
            return (False, True) if self._may_be_retry else (False,), _NO_APPROVAL
        try:
            return (self._quorum.answers(rule),), _NO_APPROVAL
        except Unavailable as lacking:
            return (False, True), lacking.lack

    def _judge_rule(self, rule: Rule) -> None:
        states, lack = self._approved_in(rule)
        verdicts = [
            Verdict(False)
            if len(states) > 1 and self._is_ruled_out(rule, approved)
            else self.judge.judge(rule, approved=approved)
            for approved in states
        ]
        verdict = verdicts[0]
        if any(one.cause == ABSENT for one in verdicts):
            raise Unavailable(f"a rule cannot be run here: {verdict.detail}", Needs.ENGINE)
        if verdict[:2] != verdicts[-1][:2]:
            if not (verdict.holds or rule.warn or self._refused):
                self.lacks.append(lack)
        elif verdict.holds:
            self.passed.add(rule.name)
        elif rule.warn:
            self.warned.add(rule.name)
        else:
            self.failures.append(failure_of(rule, verdict))

    def _is_ruled_out(self, rule: Rule, approved: bool) -> bool:
        """Only then would the gate have read something that the decision does not cite.

        To suppose it anyway would blame an honest decision for the citation that it lacks.
        """
        return (
            rule.require is not None
            and self.judge.applies_only_if(rule, approved=approved)
            and not _cites_all(self._case, rule.require.reads)
        )

    def _judge_binding(self) -> None:
        for breach in () if is_bare_no(self._case) else breaches(self._case):
            failure = builtin(breach.rule, breach.reason)
            if self._refused or (breach.approvable and answers_breach(self._quorum, failure)):
                continue
            if breach.approvable and self._may_be_retry:
                self.lacks.append(_NO_APPROVAL)
            else:
                self.failures.append(failure)


def tables_needed(case: Case, policy: Policy) -> Iterator[str]:
    """The fields of the closed tables that a second evaluation of this step would ask for."""
    core, judge = case.core, Judge(case)
    try:
        if core.kind == kinds.DELEGATION:
            policy.fan_out(core.zone)
    except Unavailable as lacking:
        yield lacking.lack.field
    for total in policy.totals.values():
        # If its `when` cannot be judged, the header says whether it counted.
        is_for = any(one.counted and one.total.name == total.name for one in core.decision.tallies)
        with suppress(Unavailable):
            is_for = is_for or (total.lack is not None and judge.totals.applies(total).holds)
        if total.lack and is_for:
            yield total.lack.field
    if core.kind == kinds.APPROVAL and case.claim is None:
        with suppress(Unavailable):
            yield from (lack.field for lack in closed_terms(case, policy))
    with suppress(Unavailable):
        for rule in _applicable(case, policy, zones_surely_left(case)):
            with suppress(Unavailable):
                # Whoever knows the sum may find that the rule applies.
                reads_sum = rule.when is not None and "totals" in rule.when.reads.variables
                if rule.lack is not None and (reads_sum or judge.may_apply(rule)):
                    yield rule.lack.field


def _cites_all(case: Case, reads: Reads) -> bool:
    decision = case.core.decision
    totals = case.facts.policy()[1].totals.keys()
    read = totals if reads.totals is None else totals & reads.totals
    state = {cite.name for cite in decision.cites if cite.role == STATE}
    has_sums = read <= {tally.total.name for tally in decision.tallies}
    return has_sums and reads.state is not None and reads.state <= state


def _applicable(case: Case, policy: Policy, sources: list[str]) -> Iterator[Rule]:
    yield from passages(case.core, policy, sources)
    if _meets_rules(case):
        yield from rules_for(case, policy)


def _meets_rules(case: Case) -> bool:
    """Without its refusal, nothing says which rules an approval answers."""
    return case.core.kind != kinds.APPROVAL or case.claim is None


def zones_surely_left(case: Case) -> list[str]:
    """A transition leaves at least the zone that it names."""
    if case.core.kind != kinds.ZONE_TRANSITION:
        return []
    with suppress(Unavailable):
        if not case.lacks_local_parent():
            return zones_left(case)
    return [source] if (source := case.core.zone_transition.source) else []


def _cited_failures(case: Case) -> Iterator[pb.Failure]:
    """To cite one of these at all is to admit that the step should have been refused."""
    roles = {cite.role for cite in case.core.decision.cites}
    if CLOSED in roles:
        yield builtin("closed", "")
    if REVOCATION in roles and not (declines(case.core) and is_bare_no(case)):
        yield builtin("policy", "")


def _terms_failures(case: Case) -> Iterator[pb.Failure]:
    """The terms bind the step, however it descends from its delegation."""
    core = case.core
    if (under := under_of(core)) is None:
        yield from authority_failures(case)
    elif core.lineage != delegated_lineage(core.partition, under.id):
        yield builtin("authority", "")
    else:
        yield from authority_failures(Case(core, [case.facts.header(under)], case.body, case.facts))
