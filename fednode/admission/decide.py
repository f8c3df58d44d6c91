"""The one function that admits or refuses a step. The commit path and the verifier both call it.

It fails closed: a rule that gives anything but `true` has failed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from fednode.admission.builtin.approvals import approval_failures, approver_failures, quorum_of
from fednode.admission.builtin.authority import authority_failures, is_bare_no, offered
from fednode.admission.builtin.bindings import breaches
from fednode.admission.builtin.mutations import mutation_failures
from fednode.admission.builtin.policy_labels import label_failures
from fednode.admission.builtin.policy_tables import table_failures
from fednode.admission.builtin.quorum import Quorum, failed_rules
from fednode.admission.builtin.stops import closed_run_failures, revocation_failures
from fednode.admission.builtin.zones import inherited_zone, starting_zone, zone_failures, zones_left
from fednode.admission.case import Case, builtin
from fednode.admission.engines.base import Verdict
from fednode.admission.judge import Judge
from fednode.admission.own_predicate import own_predicate
from fednode.admission.policy import ANY_ONE_APPROVAL, OWN_RULE, Policy, Rule, TotalTable
from fednode.admission.state import BINDING
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.graph.kinds import ABSENT, BUDGET, ERROR
from fednode.v1 import node_pb2 as pb

_CAUSES = {
    ERROR: "The rule could not be evaluated.",
    BUDGET: "The rule ran out of its budget.",
    ABSENT: "The rule's evaluator was absent.",
}


@dataclass(slots=True)
class Ruling:
    decision: pb.Decision
    failures: list[pb.Failure]
    approvable: bool = False
    # If the step is a refusal's first retry.
    quorum: Quorum | None = None
    # An engine's own words, which may quote a value and so are never stored.
    detail: str = ""
    # By the name of each tally's total, what the step adds to it.
    amounts: dict[str, Decimal] = field(default_factory=dict)


def decide(case: Case) -> Ruling:
    core = case.core
    is_approval = core.kind == kinds.APPROVAL
    policy_id, policy = case.facts.policy()
    decision = pb.Decision(policy=policy_id)
    sources = zones_left(case) if core.kind == kinds.ZONE_TRANSITION else []
    ruling = Ruling(decision, list(_builtin_failures(case, policy, sources, decision)))
    judge = Judge(case)
    counting: Collection[TotalTable] = ()
    if (policy.labels or policy.totals) and not is_bare_no(case):
        counting = policy.totals.values()
        for label in policy.labels:
            ruling.failures += label_failures(case, label, judge)
        for total in counting:
            ruling.failures += judge.totals.failures(total)
        ruling.detail = judge.totals.detail
    if is_approval:
        ruling.failures += approver_failures(case, policy, judge.engines)
    meets_builtins = not ruling.failures

    ruling.quorum = quorum = None if is_approval else quorum_of(case)
    waits = False
    for breach in () if is_approval or is_bare_no(case) else breaches(case):
        failure = builtin(breach.rule, breach.reason)
        if not (breach.approvable and answers_breach(quorum, failure)):
            ruling.failures.append(failure)
            waits, meets_builtins = True, meets_builtins and breach.approvable
    failed = []
    checks = [*passages(core, policy, sources)] if sources or core.clears else []
    checks += rules_for(case, policy)
    if core.predicate:
        checks.append(own_rule(case))
    for check in checks:
        verdict = judge.judge(check, approved=quorum is not None and quorum.answers(check))
        if verdict.holds:
            continue
        # With no evaluator there is no verdict to record, so even a warning refuses.
        if check.warn and verdict.cause != ABSENT:
            decision.warnings.append(check.name)
            continue
        failed.append(check)
        ruling.failures.append(failure_of(check, verdict))
        ruling.detail = ruling.detail or verdict.detail
    # An approval is not itself approved, and a refused retry starts again as a new attempt.
    if (failed or waits) and meets_builtins and not is_approval and quorum is None:
        verdicts = [judge.judge(check, approved=True) for check in failed]
        ruling.approvable = all(verdict.holds for verdict in verdicts)
        for failure, verdict in zip(ruling.failures[::-1], verdicts[::-1], strict=False):
            if verdict.cause == ABSENT:
                failure.cause = ABSENT

    for tally, amount in judge.totals.tallies(counting) if policy.totals else ():
        decision.tallies.append(tally)
        ruling.amounts[tally.total.name] = amount
    if quorum is not None:
        judge.engines |= quorum.engines
    decision.engines.extend(sorted(judge.engines))
    for (role, name), cited in sorted(case.cited.items()):
        decision.cites.add(role=role, name=name, id=cited.ref.id)
    return ruling


def answers_breach(quorum: Quorum | None, failure: pb.Failure) -> bool:
    return quorum is not None and failure.rule in quorum.failed and quorum.meets(ANY_ONE_APPROVAL)


def failure_of(check: Rule, verdict: Verdict) -> pb.Failure:
    reason = f"{_CAUSES[verdict.cause]} {check.reason}" if verdict.cause else check.reason
    return pb.Failure(rule=check.name, reason=reason, cause=verdict.cause)


def refusal_core(candidate: pb.Core, refusal: pb.Refusal, parents: Sequence[Header]) -> pb.Core:
    """The refusal takes the candidate's place, but none of the zone or audience it asked for."""
    inherited = inherited_zone(candidate.partition, parents)
    core = pb.Core(
        version=candidate.version,
        partition=candidate.partition,
        lineage=candidate.lineage,
        seq=candidate.seq,
        kind=kinds.REFUSAL,
        name=candidate.name,
        actor=candidate.actor,
        zone=starting_zone(candidate) if inherited is None else inherited,
        time=candidate.time,
        parents=candidate.parents,
        body=candidate.body,
        labels=candidate.labels,
        refusal=pb.Refusal(
            candidate=candidate, failures=refusal.failures, approvable=refusal.approvable
        ),
    )
    # Children inherit authority from a refusal, so it keeps only what its parents offered.
    offers = offered(candidate.partition, candidate.lineage, parents)
    if offers:
        named = under_of(candidate)
        under = named if named is not None and named in offers else min(offers)
        core.under.CopyFrom(under.link(candidate.partition))
    return core


def _builtin_failures(
    case: Case, policy: Policy, sources: Sequence[str], decision: pb.Decision
) -> Iterator[pb.Failure]:
    kind = case.core.kind
    yield from revocation_failures(case, decision.policy)
    case.cite(BINDING)
    yield from closed_run_failures(case)
    yield from zone_failures(case)
    yield from authority_failures(case)
    if kind == kinds.DELEGATION:
        decision.siblings = case.facts.siblings()
    yield from table_failures(case.core, policy, sources, decision.siblings)
    if kind == kinds.MUTATION:
        yield from mutation_failures(case, decision.policy)
    elif kind == kinds.APPROVAL:
        yield from approval_failures(case)


def passages(core: pb.Core, policy: Policy, sources: Sequence[str]) -> Iterator[Rule]:
    """The gates that a step passes, and the clearances that it uses."""
    if sources:
        destination = core.zone_transition.destination
        gates = (gate for source in sources for gate in policy.gates_for(source, destination))
        yield from {gate.name: gate for gate in gates}.values()
    for label in core.clears[:]:
        if clearance := policy.clearance_for(label):
            yield clearance


def rules_for(case: Case, policy: Policy) -> Sequence[Rule]:
    """Most of those whose `when` is known to be false are left out."""
    if is_bare_no(case):
        return ()
    return policy.index.left_for(case.core, case.body, answered_by(case))


def answered_by(case: Case) -> frozenset[str]:
    """An approval carries its refusal's labels, so the rules that it answers would refuse it."""
    return failed_rules(case.parents[0]) if case.core.kind == kinds.APPROVAL else frozenset()


def own_rule(case: Case) -> Rule:
    return Rule(OWN_RULE, None, own_predicate(case), "The step does not meet its own predicate.")
