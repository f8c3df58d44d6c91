"""Makes each decision again, and checks what it cites against the earlier nodes that are shown.

A shown node can prove a citation stale. Only a whole run can prove it current.
"""

from __future__ import annotations

from collections import Counter
from functools import cache, partial

from fednode.admission.approvals import is_retry
from fednode.admission.case import BINDING, REVOCATION, SPENT, STATE, VALUE_FIELD
from fednode.admission.replay import DIFFERS, SAME, PolicyCache, Replay, lacked_input, replay
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.proof.completeness import Completeness
from fednode.proof.evidence import Evidence, Log, Shown
from fednode.proof.findings import Findings
from fednode.v1 import node_pb2 as pb

_Cites = dict[tuple[str, str], bytes]

_DECIDED = kinds.STEPS | {kinds.REFUSAL}


def check_decisions(evidence: Evidence, runs: Completeness, findings: Findings) -> set[Ref]:
    """Returns those that came out the same."""
    same: set[Ref] = set()
    policies: PolicyCache = {}
    for log in evidence.logs.values():
        past = _Past(log, evidence, runs, findings)
        refs = (log.entries[index].ref for index in sorted(log.entries))
        nodes = [evidence.nodes[ref] for ref in refs if ref in evidence.nodes]
        replays = [
            replay(node.header, evidence, policies) if _was_decided(node.header.core) else None
            for node in nodes
        ]
        for node, again in zip(nodes, replays, strict=True):
            header = node.header
            if again is not None:
                if again.result == SAME:
                    same.add(header.ref)
                else:
                    _report(_naming_erasure(again, node, evidence), header.ref, findings)
                past.check(node, log.index_of[header.ref.id], again)
            elif header.core.observed:
                message = "a node was imported after the fact, and no gate admitted it"
                findings.unchecked("observed", header.ref, message)
                past.check_observed(header)
            past.add(header)
    return same


def _was_decided(core: pb.Core) -> bool:
    return core.kind in _DECIDED and not core.observed


def _naming_erasure(again: Replay, node: Shown, evidence: Evidence) -> Replay:
    """Admission knows only that an input is not open. A shown erasure says why."""
    erased = [f"the field {name!r}" for name in node.erased]
    for cite in node.header.judged.decision.cites:
        cited = evidence.nodes.get(node.header.local(cite.id))
        if cite.role == STATE and cited is not None and VALUE_FIELD in cited.erased:
            erased.append(f"the value of the governed field {cite.name!r}")
    for what in erased:
        if again.why == f"{what} is not open":
            return again._replace(why=f"{what} was erased")
    return again


def _report(again: Replay, ref: Ref, findings: Findings) -> None:
    if again.result != DIFFERS:
        findings.unchecked("decision", ref, f"a decision was not made again: {again.why}")
    elif again.other_engine:
        message = f"a decision made by another engine version differs under this one: {again.why}"
        findings.insufficient("engine-version", ref, message)
    else:
        findings.invalid("decision", ref, f"a decision is false: {again.why}")


class _Past:
    """What the shown nodes say of one log, up to the node being checked."""

    def __init__(
        self, log: Log, evidence: Evidence, runs: Completeness, findings: Findings
    ) -> None:
        self._log = log
        self._evidence = evidence
        self._runs = runs
        self._findings = findings
        self._shown_below = cache(partial(runs.shown_below, log))
        self._policy_lineage = own_lineage(log.partition, "policy")
        self._policy = b""
        self._revoked: set[bytes] = set()
        self._state: dict[str, bytes] = {}
        self._closed: set[str] = set()
        self._bound: set[str] = set()
        self._holders: dict[str, str] = {}
        self._spent: set[Ref] = set()
        self._delegations: Counter[Ref] = Counter()

    def add(self, header: Header) -> None:
        core = header.core
        match core.kind:
            case kinds.POLICY:
                self._policy = header.ref.id
            case kinds.REVOCATION:
                self._revoked.add(core.parents[0].id)
            case kinds.MUTATION:
                self._state[core.mutation.field] = header.ref.id
            case kinds.BINDING:
                self._bound.add(core.lineage)
            case kinds.CLOSE | kinds.REPLY:
                self._closed.add(core.lineage)

    def check_observed(self, header: Header) -> None:
        core = header.core
        if core.kind != kinds.OUTCOME and (
            core.lineage in self._closed or core.lineage in self._bound
        ):
            self._findings.invalid(
                "observed", header.ref, "a closed or bound run has an observed node"
            )

    def check(self, node: Shown, index: int, again: Replay) -> None:
        header = node.header
        core, ref = header.judged, header.ref
        kind, lineage, is_refusal = core.kind, core.lineage, header.core.kind == kinds.REFUSAL
        cites = {(cite.role, cite.name): cite.id for cite in core.decision.cites[:]}
        self._check_policy(header, core.decision.policy, cites, index)
        if cites or again.unset_state or again.read_all_state or kind == kinds.MUTATION:
            read = dict.fromkeys(self._state if again.read_all_state else again.unset_state, b"")
            if kind == kinds.MUTATION and not is_refusal:
                read[core.mutation.field] = core.mutation.prior
            read.update((name, id) for (role, name), id in cites.items() if role == STATE)
            self._check_state(read, ref, index)
        if is_refusal:
            return
        if lineage in self._bound and (BINDING, "") not in cites:
            self._findings.invalid("unbound", ref, "a step ignores the binding of its run")
        if lineage in self._closed:
            self._findings.invalid("closed", ref, f"a step was admitted after {lineage} ended")
        if kind != kinds.APPROVAL:
            self._check_holder(core, ref)
            self._check_approvals(node, cites)
        if kind == kinds.DELEGATION:
            self._check_siblings(node)
        if lineage not in self._runs.whole:
            self._findings.unchecked(
                "run-currency",
                ref,
                "the step's run is not shown whole, so it may have been closed, held by another "
                "actor or past its fan-out",
            )

    def _check_policy(self, header: Header, cited: bytes, cites: _Cites, index: int) -> None:
        ref = header.ref
        complete = index < self._shown_below(self._policy_lineage)
        if self._is_stale(cited, self._policy, complete):
            self._findings.invalid("stale-policy", ref, "a decision ignores the policy in force")
        elif (
            cited in self._revoked
            and (REVOCATION, "") not in cites
            and not lacked_input(header.core)
        ):
            self._findings.invalid(
                "stale-policy", ref, "a decision ignores its policy's revocation"
            )
        elif not complete:
            message = f"{self._policy_lineage} is not shown whole, so another policy may have held"
            self._findings.unchecked("policy-currency", ref, message)

    def _check_state(self, read: dict[str, bytes], ref: Ref, index: int) -> None:
        # Any run may hold a mutation.
        complete = index < self._shown_below(self._log.partition)
        for name, cited in read.items():
            if self._is_stale(cited, self._state.get(name, b""), complete):
                message = f"a decision ignores the current value of {name!r}"
                self._findings.invalid("stale-state", ref, message)
        if read and not complete:
            message = f"{self._log.partition} is not shown whole, so the state read may be stale"
            self._findings.unchecked("state-currency", ref, message)

    def _is_stale(self, cited: bytes, newest_shown: bytes, complete: bool) -> bool:
        """A citation that is not shown may be newer still, unless nothing is left out."""
        return cited != newest_shown and (complete or not cited or cited in self._log.index_of)

    def _check_holder(self, core: pb.Core, ref: Ref) -> None:
        if core.HasField("under"):
            holder = self._holders.setdefault(core.lineage, core.actor)
            if holder != core.actor:
                self._findings.invalid("holder", ref, "two actors worked under one delegation")

    def _check_approvals(self, node: Shown, cites: _Cites) -> None:
        core, ref = node.header.core, node.header.ref
        for parent in node.parents:
            approval = self._evidence.header(parent)
            if approval is None or approval.core.kind != kinds.APPROVAL:
                continue
            if core.lineage not in self._runs.whole:
                message = "the step's run is not shown whole, so its approval may have been spent"
                self._findings.unchecked("approval-currency", ref, message)
            refusal = self._evidence.header(approval.parents[0])
            if refusal is None or not is_retry(core, approval, refusal):
                continue
            if parent in self._spent and (SPENT, parent.id.hex()) not in cites:
                self._findings.invalid("approval-spent", ref, f"{parent} admitted two retries")
            self._spent.add(parent)

    def _check_siblings(self, node: Shown) -> None:
        ref = node.header.ref
        steps = set()
        for parent in node.parents:
            known = self._evidence.header(parent) if parent.partition == ref.partition else None
            folds = known is not None and known.core.kind == kinds.OUTCOME
            steps.add(self._evidence.nodes[parent].parents[0] if folds else parent)
        # The true count may be higher, since a step can also delegate in runs that are not shown.
        if any(self._delegations[step] > node.header.core.decision.siblings for step in steps):
            self._findings.invalid("siblings", ref, "a delegation undercounts those before it")
        self._delegations.update(steps)
