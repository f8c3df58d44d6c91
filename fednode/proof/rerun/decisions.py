"""Makes each decision again, and checks what it cites against the earlier nodes that are shown.

A shown node can prove a citation stale. Only a whole run can prove it current.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial

from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.missing_inputs import Lack, Needs
from fednode.admission.policy_fields import PolicyFields
from fednode.admission.replay import DIFFERS, SAME, PolicyCache, Replay, lacked_input
from fednode.admission.state import (
    BINDING,
    CLOSED,
    HOLDER,
    POLICY,
    REVOCATION,
    STATE,
    Current,
)
from fednode.errors import BadPolicy, Malformed
from fednode.graph import kinds
from fednode.graph.fields.values import VALUE_FIELD, without_mark
from fednode.graph.header import Header
from fednode.graph.limits.meter import check_time
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.proof.rerun.approvals import AnswersSoFar
from fednode.proof.rerun.bundle_inputs import BundleInputs
from fednode.proof.rerun.replays import replayed
from fednode.proof.rerun.standing import Standing
from fednode.proof.rerun.totals import AddedUp, check_totals
from fednode.proof.trusted_core.completeness import Completeness
from fednode.proof.trusted_core.evidence import Log, ProvenFacts, Shown
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.trusted_core.pages import Spread
from fednode.v1 import node_pb2 as pb

_Cites = dict[tuple[str, str], bytes]

_GAP_FOR = {
    Needs.VALUE: "decision",
    Needs.PARENT: "decision",
    Needs.PARENT_READ: "citation",
    Needs.APPROVAL: "citation",
    Needs.RUN: "decision",
    Needs.CITATION: "citation",
    Needs.POLICY_TEXT: "rule-text",
    Needs.OWN_TEXT: "rule-text",
    Needs.ENGINE: "engine",
    Needs.NOTHING: "gate-lacked-input",
}


@dataclass
class Decisions:
    totals: AddedUp = field(default_factory=AddedUp)
    count: int = 0
    same: list[Ref] = field(default_factory=list)
    # For each partition, the ids of the policies that they cite.
    policies: dict[str, dict[bytes, None]] = field(default_factory=dict)


def check_decisions(
    evidence: ProvenFacts,
    runs: Completeness,
    standing: Standing,
    findings: Findings,
    spread: Spread,
) -> Decisions:
    inputs = BundleInputs(evidence)
    policies: PolicyCache = {}
    decisions = Decisions(check_totals(evidence, runs, inputs, policies, findings))
    for log in evidence.logs.values():
        past = _Past(log, evidence, runs, standing, findings)
        answers = AnswersSoFar(log, inputs, policies, findings)
        refs = (log.entries[index].ref for index in sorted(log.entries))
        nodes = filter(None, map(evidence.nodes.get, refs))
        for node, again in replayed(nodes, evidence, inputs, policies, spread):
            header = node.header
            parents = filter(None, map(evidence.nodes.get, header.parent_refs))
            approvals: list[Header] = [
                one.header for one in parents if one.header.kind == kinds.APPROVAL
            ]
            past.check(node, again, approvals)
            if header.ref in decisions.totals.doubts:
                past.note_unproven(node, decisions.totals.doubts[header.ref])
            answers.add(header, approvals)
            if header.kind == kinds.POLICY:
                _check_source(node, findings)
            if again is not None and node.log is log:
                decisions.count += 1
                if again.result == SAME:
                    decisions.same.append(header.ref)
                cited = decisions.policies.setdefault(log.partition, {})
                if header.ref not in standing.background:
                    cited[header.policy or b""] = None
    return decisions


def _check_source(policy: Shown, findings: Findings) -> None:
    ref = policy.header.ref
    try:
        if PolicyFields(policy.body()).disagrees_with_source():
            findings.invalid("policy-source", ref, "a policy's text is not what its rules say")
    except Malformed as error:
        findings.invalid("policy-source", ref, str(error))
    except BadPolicy as error:
        findings.gap("engine", ref, f"its policy's text cannot be read here: {error}")


def _naming_erasure(lack: Lack, node: Shown, evidence: ProvenFacts) -> str:
    """Admission knows only that an input is not open. A shown erasure says why."""
    value, header = lack.value, node.header
    if value is None:
        return lack.why
    holder: Shown | None = node
    if value.is_governed:
        cites = {(cite.role, cite.name): cite.id for cite in header.judged.decision.cites}
        holder = evidence.nodes.get(header.local(cites.get((STATE, value.name), b"")))
    name = VALUE_FIELD if value.is_governed else value.name
    return f"{value} was erased" if holder is not None and name in holder.erased else lack.why


def _is_wholly_erased(node: Shown | None) -> bool:
    if node is None or node.body() is None:
        return False
    return all(one.commitment and one.name in node.erased for one in without_mark(node.fields()))


class _Past:
    """What the shown nodes say of one log, up to the node being checked."""

    def __init__(
        self,
        log: Log,
        evidence: ProvenFacts,
        runs: Completeness,
        standing: Standing,
        findings: Findings,
    ) -> None:
        self._standing = standing
        self._log = log
        self._evidence = evidence
        self._runs = runs
        self._findings = findings
        self._shown_below = cache(partial(runs.shown_below, log))
        self._policy_lineage = own_lineage(log.partition, "policy")
        self._current = Current()
        self._delegations: Counter[Ref] = Counter()

    def check(self, node: Shown, again: Replay | None, approvals: list[Header]) -> None:
        """`again` is given for a node that was decided. `approvals` are among its parents."""
        header = node.header
        check_time()
        index = self._log.index_of[header.ref.id]
        self._check_parents_exist(node, index)
        if again is not None:
            self._report(node, again)
            self._check_decision(node, index, again, bool(approvals))
        elif header.core.observed:
            self._check_observed(node)
        if self._log in self._runs.resumed_at and header.core.kind not in kinds.OWN_EVENTS:
            self._check_recovery(node)
        # Of its parents, only an approval bears on what a node makes current.
        self._current.add(header, [one.ref for one in approvals], self._evidence.header)

    def note_unproven(self, node: Shown, doubts: list[str]) -> None:
        for doubt in doubts:
            self._gap(node, "total", doubt)

    def _gap(self, node: Shown, code: str, detail: str = "") -> None:
        """Of a copy, nothing more is said than that it is one."""
        ref = node.header.ref
        if ref in self._standing.copies:
            code = (
                "second-hand" if self._standing.needs_its_owner(node.header) else "other-partition"
            )
            self._findings.gap(code, ref)
        elif node.log is self._log:
            self._findings.gap(code, ref, detail)

    def _report(self, node: Shown, again: Replay) -> None:
        ref = node.header.ref
        if again.result != DIFFERS:
            for lack in again.lacks:
                why = _naming_erasure(lack, node, self._evidence)
                self._gap(node, self._gap_for(lack, node), why)
        elif again.other_engine:
            self._findings.gap("engine-version", ref, again.why)
        else:
            self._findings.invalid("decision", ref, f"in its decision, {again.why}")

    def _gap_for(self, lack: Lack, node: Shown) -> str:
        header = node.header
        if lack.needs is Needs.PARENT_READ and header.core.lineage not in self._runs.whole:
            return "decision"
        if lack.needs is Needs.OWN_TEXT and self._was_erased(lack, node):
            return "decision"
        if header.ref in self._standing.background:
            # Any step can be given a child, so one whose fields are open owes what it read.
            is_read = lack.needs is Needs.CITATION or lack.field == PREDICATE_FIELD
            if is_read and any(not one.commitment for one in node.fields()):
                return _GAP_FOR[lack.needs]
            is_header = lack.needs is Needs.POLICY_TEXT and node.body() is None
            if is_header or lack.needs in (Needs.CITATION, Needs.OWN_TEXT):
                return "decision"
        return _GAP_FOR[lack.needs]

    def _was_erased(self, lack: Lack, node: Shown) -> bool:
        """The rule, and all the step's fields with it. To erase a rule alone is to withhold it."""
        cites = (cite for cite in node.header.judged.decision.cites if cite.role == BINDING)
        bindings = (self._evidence.nodes.get(node.header.local(cite.id)) for cite in cites)
        return _is_wholly_erased(node) and (
            lack.field == PREDICATE_FIELD or any(map(_is_wholly_erased, bindings))
        )

    def _check_parents_exist(self, node: Shown, index: int) -> None:
        ref, partition = node.header.ref, self._log.partition
        for parent in node.parents:
            if parent.partition != partition or parent in self._evidence.nodes:
                continue
            lineage = node.header.core.lineage
            # A subject lies in the node's own run.
            is_subject = node.header.kind in kinds.ABOUT_FIRST_PARENT
            within = lineage if is_subject and parent == node.parents[0] else partition
            if index < self._shown_below(within):
                self._findings.invalid("no-such-node", ref, f"its parent {parent} does not exist")
            elif lineage in self._runs.whole:
                self._gap(node, "missing-parent")

    def _check_citations_exist(self, header: Header, cites: _Cites, index: int) -> None:
        lineages = {STATE: self._log.partition, REVOCATION: self._policy_lineage}
        for (role, _), id in cites.items():
            within = lineages.get(role, header.core.lineage)
            if id not in self._log.index_of and index < self._shown_below(within):
                message = f"it cites a node as {role!r:.40}, and {within} has no such node"
                self._findings.invalid("no-such-node", header.ref, message)

    def _check_recovery(self, node: Shown) -> None:
        if node.header.ref in self._standing.background:
            return
        if self._runs.began_before_gap(self._log, node.header.core.lineage):
            self._gap(node, "generation-gap", "a run that began before then may have done more")
        else:
            self._gap(node, "recovered")

    def _check_observed(self, node: Shown) -> None:
        core, ref = node.header.core, node.header.ref
        self._findings.gap("observed", ref)
        if core.kind != kinds.OUTCOME and (
            self._current.id_of(CLOSED, core.lineage) or self._current.id_of(BINDING, core.lineage)
        ):
            self._findings.invalid("observed", ref, "a closed or bound run has an observed node")

    def _check_decision(self, node: Shown, index: int, again: Replay, has_approval: bool) -> None:
        header = node.header
        core, ref = header.judged, header.ref
        kind, lineage, is_refusal = core.kind, core.lineage, header.kind == kinds.REFUSAL
        cites = {(cite.role, cite.name): cite.id for cite in core.decision.cites[:]}
        self._check_policy(node, core.decision.policy, cites, index)
        if cites or again.unset_state or again.read_all_state or kind == kinds.MUTATION:
            self._check_citations_exist(header, cites, index)
            unset = self._current.names(STATE) if again.read_all_state else again.unset_state
            read = dict.fromkeys(unset, b"")
            if kind == kinds.MUTATION and not is_refusal:
                read[core.mutation.field] = core.mutation.prior
            read.update((name, id) for (role, name), id in cites.items() if role == STATE)
            if read or again.read_all_state:
                self._check_state(node, read, index)
        if is_refusal:
            return
        if self._current.id_of(BINDING, lineage) and (BINDING, "") not in cites:
            self._findings.invalid("unbound", ref, "a step ignores the binding of its run")
        if self._current.id_of(CLOSED, lineage):
            self._findings.invalid("closed", ref, f"a step was admitted after {lineage} ended")
        if kind != kinds.APPROVAL:
            self._check_holder(core, ref)
            if has_approval:
                self._check_approvals(node)
        if kind == kinds.DELEGATION:
            self._check_siblings(node, index)
        if lineage not in self._runs.whole:
            self._gap(node, "run-currency")

    def _check_policy(self, node: Shown, cited: bytes, cites: _Cites, index: int) -> None:
        ref = node.header.ref
        # A census need be no better witnessed than the node, of which that is said already.
        complete = index < self._shown_below(self._policy_lineage, node.witnessed)
        resumed = self._runs.resumed_at.get(self._log, index)
        if self._is_stale(cited, self._current.id_of(POLICY), complete):
            self._findings.invalid("stale-policy", ref, "a decision ignores the policy in force")
        elif (
            self._current.id_of(REVOCATION, cited.hex())
            and (REVOCATION, "") not in cites
            and not lacked_input(node.header.core)
        ):
            message = "a decision ignores its policy's revocation"
            self._findings.invalid("stale-policy", ref, message)
        elif not complete:
            what = "cites one" if cited else "says that there was none"
            self._gap(node, "policy-currency", f"the step {what}, and the list of them is not here")
        elif self._log.index_of.get(cited, -1) < resumed < index:
            self._gap(node, "policy-before-recovery")

    def _check_state(self, node: Shown, read: dict[str, bytes], index: int) -> None:
        # Any run may hold a mutation.
        complete = index < self._shown_below(self._log.partition)
        for name, cited in read.items():
            if self._is_stale(cited, self._current.id_of(STATE, name), complete):
                message = f"a decision ignores the current value of {name!r}"
                self._findings.invalid("stale-state", node.header.ref, message)
        if not complete or self._log in self._runs.resumed_at:
            self._gap(node, "state-currency")

    def _is_stale(self, cited: bytes, newest_shown: bytes, complete: bool) -> bool:
        """A citation that is not shown may be newer still, unless nothing is left out."""
        return cited != newest_shown and (complete or not cited or cited in self._log.index_of)

    def _check_holder(self, core: pb.Core, ref: Ref) -> None:
        if core.HasField("under") and (id := self._current.id_of(HOLDER, core.lineage)):
            holder = self._evidence.nodes[Ref(ref.partition, id)]
            if holder.header.core.actor != core.actor:
                self._findings.invalid("holder", ref, "two actors worked under one delegation")

    def _check_approvals(self, node: Shown) -> None:
        """Another retry, or a denial, may lie in what is not shown."""
        if node.header.core.lineage not in self._runs.whole:
            self._gap(node, "approval-currency")

    def _check_siblings(self, node: Shown, index: int) -> None:
        ref, lineage = node.header.ref, node.header.core.lineage
        steps = set()
        for parent in node.parents:
            known = self._evidence.header(parent) if parent.partition == ref.partition else None
            elsewhere = known is not None and known.core.lineage != lineage
            if elsewhere and index >= self._shown_below(ref.partition):
                self._gap(node, "fan-out")
            folds = known is not None and known.core.kind == kinds.OUTCOME
            steps.add(self._evidence.nodes[parent].parents[0] if folds else parent)
        # The true count may be higher, since a step can also delegate in runs that are not shown.
        if any(self._delegations[step] > node.header.core.decision.siblings for step in steps):
            self._findings.invalid("siblings", ref, "a delegation undercounts those before it")
        self._delegations.update(steps)
