"""Which of a refusal's approvals count, rule by rule. The gate, the verifier and an audit ask here.

Invariant: it reads only the refusal, its fields and its approvals, so it cites nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from fednode.admission.case import Case, Facts
from fednode.admission.engines.base import Predicate
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Needs, Unavailable
from fednode.admission.policy import (
    ANY_ONE_APPROVAL,
    OWN_RULE,
    RESERVED_PREFIXES,
    ApprovalTerms,
    Policy,
    Rule,
)
from fednode.graph.header import Header
from fednode.graph.kinds import ABSENT
from fednode.graph.limits.meter import check_time
from fednode.v1 import node_pb2 as pb

_OF_THE_REFUSAL = frozenset({"node", "fields", "labels"})

# Whether a time so many microseconds after an approval's own was seen, whatever the clock says now.
Outlived = Callable[[Header, int], bool]


def failed_rules(refusal: Header) -> frozenset[str]:
    return frozenset(failure.rule for failure in refusal.core.refusal.failures)


def terms_read_fields(policy: Policy, refusal: Header) -> bool:
    """Otherwise a quorum needs no body, which may be large and lie elsewhere."""
    failed = failed_rules(refusal)
    return any(
        one is not None and "fields" in one.reads.variables
        for rule in policy.rules
        if rule.lack or (rule.name in failed and rule.terms != ANY_ONE_APPROVAL)
        for one in (rule.when, rule.terms.approver)
    )


class Quorum:
    def __init__(
        self,
        refusal: Header,
        body: pb.Body | None,
        approvals: Sequence[Header],
        now: int,
        outlived: Outlived = lambda _approval, _length: False,
    ) -> None:
        self.refusal = refusal
        self.approvals = approvals
        self.failed = failed_rules(refusal)
        self._now = now
        self._outlived = outlived
        # The refusal's envelope gives the labels, and nothing that is evaluated here reads a fact.
        self._case = Case(refusal.judged, (), body, cast("Facts", None), claim=refusal)
        self._judge = Judge(self._case)

    @property
    def engines(self) -> set[str]:
        return self._judge.engines

    def answers(self, rule: Rule) -> bool:
        """The value of `approved` in that rule."""
        return rule.name in self.failed and self.meets(rule.terms)

    def meets(self, terms: ApprovalTerms) -> bool:
        return len(self.counted(terms)) >= terms.count

    def counted(self, terms: ApprovalTerms) -> list[Header]:
        """The newest of each actor."""
        return list(
            {
                one.core.actor: one
                for one in self.approvals
                if not self.has_expired(one, terms) and self.allows(one.core, terms)
            }.values()
        )

    def has_expired(self, approval: Header, terms: ApprovalTerms) -> bool:
        if terms.expires is None:
            return False
        # In either direction, or an approval that is dated far ahead would never expire.
        is_far = abs(self._now - approval.core.time) >= terms.expires
        return is_far or self._outlived(approval, terms.expires)

    def allows(self, approval: pb.Core, terms: ApprovalTerms) -> bool:
        check_time()
        if approval.actor in ("", self.refusal.core.actor):
            return False
        if (approver := terms.approver) is None:
            return True
        if approver.reads.variables - _OF_THE_REFUSAL - {"approver"}:
            return False
        who = {"actor": approval.actor, "roles": list(approval.approval.roles)}
        verdict = self._judge.evaluate(approver, approver=who)
        if verdict.cause == ABSENT:
            raise Unavailable(f"a rule's `approver` cannot be run: {verdict.detail}", Needs.ENGINE)
        return verdict.holds

    def terms_in(self, policy: Policy) -> dict[str, ApprovalTerms]:
        """For each failed rule. Any one approval answers a gate, a plan, or a rule now gone."""
        terms = dict.fromkeys(sorted(self.failed), ANY_ONE_APPROVAL)
        for rule in policy.rules:
            if rule.name in terms and rule.terms != ANY_ONE_APPROVAL and self._may_apply(rule):
                terms[rule.name] = rule.terms
        return terms

    def closed_rules(self, policy: Policy) -> Iterator[Rule]:
        """Those whose names are not shown, and that may be failed ones."""
        unseen = self.failed.difference((rule.name for rule in policy.rules), [OWN_RULE])
        if not all(name.startswith(RESERVED_PREFIXES) for name in unseen):
            yield from (rule for rule in policy.rules if rule.lack and self._may_apply(rule))

    def _may_apply(self, rule: Rule) -> bool:
        return not _is_about_refusal(rule.when) or Judge(self._case).may_apply(rule)


def _is_about_refusal(when: Predicate | None) -> bool:
    return when is not None and when.reads.variables <= _OF_THE_REFUSAL


def is_revived(policy: Policy, by_clock: Quorum, by_log: Quorum) -> bool:
    """Whether some rule is answered only because the clock went back."""
    return any(
        rule.terms.expires is not None and by_clock.answers(rule) and not by_log.answers(rule)
        for rule in policy.rules
    )
