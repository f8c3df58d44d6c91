"""The one function that admits or refuses a step. The commit path and the verifier both call it.

It fails closed: a rule that gives anything but `true` has failed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fednode.admission.approvals import approval_failures, approval_of, failed_rules
from fednode.admission.authority import authority_failures, declines, offered
from fednode.admission.bindings import breaches
from fednode.admission.case import BINDING, CLOSED, REVOCATION, STATE, Case, Unavailable, builtin
from fednode.admission.engine import ABSENT, BUDGET, ERROR, Predicate, Verdict
from fednode.admission.own_predicate import own_predicate
from fednode.admission.policy import OWN_RULE, Policy
from fednode.admission.variables import Variables
from fednode.admission.zones import inherited_zone, starting_zone, zone_failures, zones_left
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.v1 import node_pb2 as pb

_CAUSES = {
    ERROR: "The rule could not be evaluated.",
    BUDGET: "The rule ran out of its budget.",
    ABSENT: "The rule's evaluator was absent.",
}


@dataclass
class Ruling:
    decision: pb.Decision
    failures: list[pb.Failure]
    approvable: bool = False
    # The approval that the step spends, if it is admitted.
    approval: Header | None = None
    # An engine's own words, which may quote a value and so are never stored.
    detail: str = ""


class _Check(NamedTuple):
    name: str
    when: Predicate | None
    require: Predicate
    reason: str
    warn: bool = False


def decide(case: Case, *, without_own: bool = False) -> Ruling:
    """`without_own` leaves out the step's own predicate, for an auditor who cannot read it."""
    core = case.core
    policy_id, policy = case.facts.policy()
    decision = pb.Decision(policy=policy_id)
    ruling = Ruling(decision, list(_builtin_failures(case, policy, decision)))
    meets_builtins = not ruling.failures

    approved: frozenset[str] = frozenset()
    if core.kind != kinds.APPROVAL and (found := approval_of(case)):
        ruling.approval, approved = found[0], failed_rules(found[1])
    waits = False
    for breach in () if core.kind == kinds.APPROVAL or _is_bare_no(case) else breaches(case):
        failure = builtin(breach.rule, breach.reason)
        if not (breach.approvable and failure.rule in approved):
            ruling.failures.append(failure)
            waits, meets_builtins = True, meets_builtins and breach.approvable
    judge = _Judge(case)
    failed = []
    checks = list(_checks(case, policy))
    if core.predicate and not without_own:
        reason = "The step does not meet its own predicate."
        checks.append(_Check(OWN_RULE, None, own_predicate(case), reason))
    for check in checks:
        verdict = judge.judge(check, approved=check.name in approved)
        if verdict.holds:
            continue
        # With no evaluator there is no verdict to record, so even a warning refuses.
        if check.warn and verdict.cause != ABSENT:
            decision.warnings.append(check.name)
            continue
        failed.append(check)
        reason = f"{_CAUSES[verdict.cause]} {check.reason}" if verdict.cause else check.reason
        ruling.failures.append(pb.Failure(rule=check.name, reason=reason, cause=verdict.cause))
        ruling.detail = ruling.detail or verdict.detail
    # An approval is not itself approved, and a refused retry starts again as a new attempt.
    if (
        (failed or waits)
        and meets_builtins
        and core.kind != kinds.APPROVAL
        and ruling.approval is None
    ):
        verdicts = [judge.judge(check, approved=True) for check in failed]
        ruling.approvable = all(verdict.holds for verdict in verdicts)
        for failure, verdict in zip(ruling.failures[::-1], verdicts[::-1], strict=False):
            if verdict.cause == ABSENT:
                failure.cause = ABSENT

    decision.engines.extend(sorted(judge.engines))
    for (role, name), cited in sorted(case.cited.items()):
        decision.cites.add(role=role, name=name, id=cited.ref.id)
    return ruling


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


def _builtin_failures(case: Case, policy: Policy, decision: pb.Decision) -> Iterator[pb.Failure]:
    core = case.core
    if decision.policy and case.cite(REVOCATION) and not _is_bare_no(case):
        yield builtin("policy", "The policy in force was revoked, and no other has been set.")
    case.cite(BINDING)
    if case.cite(CLOSED):
        yield builtin("closed", "The run is closed, and takes no more steps.")
    yield from zone_failures(case)
    yield from authority_failures(case)
    for label in core.clears[:]:
        if policy.clearance_for(label) is None:
            yield builtin("clear", f"The policy has no [[clear]] for the label {label!r}.")
    match core.kind:
        case kinds.DELEGATION:
            decision.siblings = case.facts.siblings()
            if decision.siblings >= (bound := policy.fan_out(core.zone)):
                yield builtin("fan-out", f"A step in this zone makes at most {bound} delegations.")
        case kinds.ZONE_TRANSITION:
            destination = core.zone_transition.destination
            for source in zones_left(case):
                if policy.gate_for(source, destination) is None:
                    yield builtin(
                        "gate", f"The policy has no gate from {source!r} to {destination!r}."
                    )
        case kinds.MUTATION:
            if not decision.policy or core.mutation.policy != decision.policy:
                yield builtin("policy", "A mutation must be authorised by the policy in force.")
            current = case.cite(STATE, core.mutation.field)
            if core.mutation.prior != (b"" if current is None else current.ref.id):
                yield builtin("prior-value", "The prior value is stale. Read the field again.")
        case kinds.APPROVAL:
            yield from approval_failures(case)


def _checks(case: Case, policy: Policy) -> Iterator[_Check]:
    core = case.core
    if core.kind == kinds.ZONE_TRANSITION:
        gates = {
            gate.name: gate
            for source in zones_left(case)
            for gate in policy.gates_for(source, core.zone_transition.destination)
        }
        for gate in gates.values():
            if gate.require is not None:
                yield _Check(gate.name, None, gate.require, gate.reason)
    for label in core.clears[:]:
        if clearance := policy.clearance_for(label):
            yield _Check(clearance.name, None, clearance.require, clearance.reason)
    if _is_bare_no(case):
        return
    # An approval carries its refusal's labels, so the rules that it answers would refuse it too.
    answered = failed_rules(case.parents[0]) if core.kind == kinds.APPROVAL else ()
    for rule in policy.rules:
        if rule.name not in answered:
            yield _Check(rule.name, rule.when, rule.require, rule.reason, rule.warn)


def _is_bare_no(case: Case) -> bool:
    """A reply that declines, with no field and no label cleared, which no policy can stop."""
    if not declines(case.core) or case.core.clears:
        return False
    if case.body is None:
        raise Unavailable("its fields are withheld")
    return not case.body.fields


class _Judge:
    def __init__(self, case: Case) -> None:
        self._variables = Variables(case)
        self.engines: set[str] = set()

    def judge(self, check: _Check, *, approved: bool) -> Verdict:
        if check.when is not None:
            applies = self._evaluate(check.when, approved)
            if applies.cause:
                return applies
            if not applies.holds:
                return Verdict(True)
        return self._evaluate(check.require, approved)

    def _evaluate(self, predicate: Predicate, approved: bool) -> Verdict:
        verdict = predicate.evaluate(self._variables.read_by(predicate.reads, approved=approved))
        if verdict.cause != ABSENT and (engine := predicate.engine):
            self.engines.add(engine)
        return verdict
