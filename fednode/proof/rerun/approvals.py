"""Holds each approval, denial and retry to what the earlier shown nodes did with its refusal.

Whether a retry's approvals meet its rules is part of its decision, which is made again.
"""

from __future__ import annotations

from bisect import bisect_right
from contextlib import suppress

from fednode.admission.builtin.quorum import Quorum, is_revived
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.replay import CitedFacts, Inputs, PolicyCache
from fednode.admission.state import RetriedRefusal, retry_by
from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.evidence import Log
from fednode.proof.trusted_core.findings import Findings


class AnswersSoFar:
    """Call `add` for each shown node of one log, in order."""

    def __init__(self, log: Log, inputs: Inputs, policies: PolicyCache, findings: Findings) -> None:
        self._log = log
        self._inputs = inputs
        self._policies = policies
        self._findings = findings
        # These hold refusals.
        self._denied: set[Ref] = set()
        self._retried: set[Ref] = set()
        self._approved: set[Ref] = set()
        # The index and time of each node that no later one has caught up with. The times fall.
        self._peaks: list[tuple[int, int]] = []

    def add(self, header: Header, approvals: list[Header]) -> None:
        """`approvals` are those of its shown parents that are approvals."""
        core = header.core
        if core.kind in (kinds.APPROVAL, kinds.DENIAL):
            self._add_answer(header, header.parents[0])
        elif (
            approvals
            and core.HasField("decision")
            and (retry := retry_by(core, approvals, self._inputs.header))
        ):
            self._add_retry(header, retry)
        while self._peaks and self._peaks[-1][1] <= core.time:
            self._peaks.pop()
        self._peaks.append((self._log.index_of[header.ref.id], core.time))

    def _add_answer(self, header: Header, refusal: Ref) -> None:
        kind, ref = header.core.kind, header.ref
        if refusal in self._denied:
            self._findings.invalid("denied", ref, f"{refusal} has this {kind} after its denial")
        elif refusal in self._retried:
            message = f"{refusal} has this {kind} after its retry"
            self._findings.invalid("recorded-twice", ref, message)
        elif kind == kinds.DENIAL:
            subject = self._inputs.header(refusal)
            if subject is not None and not subject.core.refusal.approvable:
                self._findings.invalid("subject", ref, "a denial of what no approval could admit")
        elif refusal in self._approved and not self._may_have_terms(header):
            self._findings.invalid("recorded-twice", ref, f"{refusal} has a second approval")
        (self._denied if kind == kinds.DENIAL else self._approved).add(refusal)

    def _may_have_terms(self, step: Header) -> bool:
        if not (id := step.core.decision.policy):
            return False
        policy = self._inputs.header(step.local(id))
        return policy is None or policy.core.HasField("policy")

    def _add_retry(self, header: Header, retry: RetriedRefusal) -> None:
        ref, refusal = header.ref, retry.refusal.ref
        if not retry.is_void_for(header.core):
            if refusal in self._retried:
                message = f"the approval of {refusal} admitted two retries"
                self._findings.invalid("approval-spent", ref, message)
            elif refusal in self._denied:
                self._findings.invalid("denied", ref, f"{refusal} was retried after its denial")
            elif self._peaks and self._peaks[0][1] > header.core.time:
                self._check_clock(header, retry)
        self._retried.add(refusal)

    def _check_clock(self, header: Header, retry: RetriedRefusal) -> None:
        # The decision's own second evaluation reports whatever is lacking or wrong here.
        with suppress(Unavailable, FednodeError):
            policy = CitedFacts(header, self._inputs, self._policies).policy()[1]
            given = retry.refusal, self._inputs.body(header.ref), retry.approvals, header.core.time
            if is_revived(policy, Quorum(*given), Quorum(*given, self._was_outlived)):
                message = "an approval had expired, and a clock that went back revived it"
                self._findings.invalid("approval-expired", header.ref, message)

    def _was_outlived(self, approval: Header, length: int) -> bool:
        index = self._log.index_of.get(approval.ref.id, -1)
        at = bisect_right(self._peaks, index, key=lambda peak: peak[0])
        return at < len(self._peaks) and self._peaks[at][1] >= approval.core.time + length
