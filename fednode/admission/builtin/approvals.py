"""A refusal's approvals admit one retry of exactly what was refused."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from fednode.admission.builtin.quorum import Quorum, terms_read_fields
from fednode.admission.case import Case, builtin
from fednode.admission.missing_inputs import Lack, Unavailable
from fednode.admission.policy import Policy
from fednode.admission.state import DENIED, SPENT, retry_by
from fednode.v1 import node_pb2 as pb


def approval_failures(case: Case) -> Iterator[pb.Failure]:
    """Those that no policy has a say in."""
    core, refusal = case.core, case.parents[0].core
    if not refusal.refusal.approvable:
        yield builtin("approval", "An approval would not have admitted the refused step.")
    if not core.actor or core.actor == refusal.actor:
        yield builtin("approval", "An approver must be named, and not be the step's own actor.")


def approver_failures(case: Case, policy: Policy, engines: set[str]) -> Iterator[pb.Failure]:
    """An approval must be able to help some rule that failed. Adds to `engines` those that ran."""
    if any(approval_failures(case)):
        return
    for lack in closed_terms(case, policy):
        raise Unavailable(*lack)
    quorum = _of_approval(case, policy)
    terms = quorum.terms_in(policy)
    if not any(quorum.allows(case.core, one) for one in terms.values()):
        names = ", ".join(map(repr, terms))
        yield builtin("approver", f"No rule that failed accepts this approver: {names:.400}.")
    engines |= quorum.engines


def closed_terms(case: Case, policy: Policy) -> Iterator[Lack]:
    """For an approval, the closed rules that may say who can give it."""
    if any(rule.lack for rule in policy.rules):
        header = case.facts.header(case.parents[0].local(case.facts.policy()[0]))
        # A policy with no outline has no terms.
        if header.core.HasField("policy"):
            closed = _of_approval(case, policy).closed_rules(policy)
            yield from filter(None, (one.lack for one in closed))


def _of_approval(case: Case, policy: Policy) -> Quorum:
    refusal, body = case.parents[0], None
    if terms_read_fields(policy, refusal):
        with suppress(Unavailable):
            body = case.facts.body(refusal.ref)
    return Quorum(refusal, body, (), case.core.time)


def quorum_of(case: Case) -> Quorum | None:
    """If the candidate is a refusal's first retry. After a denial, it holds no approval."""
    retry = retry_by(case.core, case.parents, case.facts.header)
    if retry is None or any(case.cite(SPENT, one.ref.id.hex()) for one in retry.approvals):
        return None
    approvals = () if case.cite(DENIED, retry.refusal.ref.id.hex()) else retry.approvals
    return Quorum(retry.refusal, case.body, approvals, case.core.time)
