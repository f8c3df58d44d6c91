"""Verifies a bundle, and then judges each step that ran by the auditor's own policy file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Unpack

from fednode.admission.new_policies import parse_new_policy, vet
from fednode.admission.policy import Policy, policy_files
from fednode.admission.state import Current
from fednode.errors import BadPolicy
from fednode.files import StrPath
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.limits.allowance import Raised, limited
from fednode.graph.limits.meter import check_time
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.proof.asked import Asked
from fednode.proof.rerun.bundle_inputs import BundleInputs
from fednode.proof.rerun.observed_steps import ObservedSteps
from fednode.proof.rerun.own_labels import OwnLabels
from fednode.proof.rerun.own_rules import (
    FAILED,
    NOT_JUDGED,
    PASSED,
    WARNED,
    RuleResult,
    ShownContext,
    StepAudit,
    case_of,
    names_in,
)
from fednode.proof.rerun.own_totals import OwnTotals
from fednode.proof.rerun.reach import LogReach
from fednode.proof.rerun.repeated_calls import RepeatedCalls
from fednode.proof.rerun.unknown_labels import label_warnings
from fednode.proof.trusted_core.completeness import Completeness
from fednode.proof.trusted_core.evidence import Log, ProvenFacts
from fednode.proof.trusted_core.findings import INSUFFICIENT, INVALID, Findings
from fednode.proof.verification_report import EXIT_CODES, Report
from fednode.proof.verifier import examine
from fednode.trust.federation import Federation

_WORST_FIRST = (FAILED, NOT_JUDGED, WARNED)
_Judged = tuple[list[RuleResult], dict[str, Decimal], int]


@dataclass(frozen=True)
class FlaggedStep:
    """A step that did not simply pass. `rules` and `reason` are those of its worst result."""

    node: Node
    # Every rule that did not pass, the worst first.
    checks: list[RuleResult]
    # The totals that those rules read.
    sums: dict[str, Decimal] = field(default_factory=dict)
    # For an observed step, in microseconds by its trace's clock. Zero if that is not shown.
    began: int = 0

    @property
    def result(self) -> str:
        return self.checks[0].result

    @property
    def rules(self) -> list[str]:
        return [one.rule for one in self.checks if one.result == self.result]

    @property
    def reason(self) -> str:
        reasons = (one.reason for one in self.checks if one.result == self.result)
        return "; ".join(dict.fromkeys(reasons))

    def to_json(self) -> dict[str, Any]:
        return {
            "ref": self.node.ref,
            "lineage": self.node.lineage,
            "name": self.node.name,
            **({"observed": True} if self.node.observed else {}),
            "result": self.result,
            "rules": self.rules,
            "reason": self.reason,
            "checks": [
                {"rule": one.rule, "result": one.result, "reason": one.reason}
                for one in self.checks
            ],
        }


@dataclass
class Audit:
    """What `audit` returns."""

    report: Report
    # For each table of the file, how many steps it applied to.
    applied: dict[str, int]
    steps: int = 0
    rows: list[FlaggedStep] = field(default_factory=list)
    # Of the rules themselves: a sentence for each label that they look for in vain.
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        """So that `if audit(...)` says yes only if there were steps, and all of them passed."""
        return self.exit_code == 0

    def count(self, result: str) -> int:
        return sum(row.result == result for row in self.rows)

    @property
    def exit_code(self) -> int:
        """As the command's."""
        if self.count(FAILED):
            return EXIT_CODES[INVALID]
        falls_short = not self.steps or self.count(NOT_JUDGED)
        return self.report.exit_code or (EXIT_CODES[INSUFFICIENT] if falls_short else 0)


def audit(
    path: StrPath,
    *,
    trust: StrPath | Federation,
    rules: StrPath,
    since: StrPath | Sequence[StrPath] | None = None,
    timestamp_root: StrPath | None = None,
    limits: Raised | None = None,
    **asked: Unpack[Asked],
) -> Audit:
    """Verifies a bundle, then judges its steps by the policy file `rules`.

    The other options are those of `verify`.
    """
    with policy_files(rules) as files:
        policy = parse_new_policy(*files)
        if not names_in(policy):
            raise BadPolicy("it contains no rule", remedy="Add a [[rule]] for the steps to meet.")
        mentions = vet(files[0])
    with limited(limits):
        report, evidence = examine(
            path, trust=trust, since=since, timestamp_root=timestamp_root, **asked
        )
        warnings = list(label_warnings(mentions, report.nodes)) if report.nodes else []
        return replace(_audit(policy, report, evidence), warnings=warnings)


def _audit(policy: Policy, report: Report, evidence: ProvenFacts) -> Audit:
    found = Audit(report, dict.fromkeys(names_in(policy), 0))
    # An invalid or untrusted bundle shows no node.
    nodes = {node.header.ref: node for node in report.nodes}
    for header, (checks, sums, began) in _judged(policy, evidence, report.nodes) if nodes else ():
        found.steps += 1
        for check in checks:
            if check.applies and check.rule in found.applied:
                found.applied[check.rule] += 1
        if short := [check for check in checks if check.result != PASSED]:
            short.sort(key=lambda check: _WORST_FIRST.index(check.result))
            found.rows.append(FlaggedStep(nodes[header.ref], short, sums, began))
    return found


def _judged(
    policy: Policy, evidence: ProvenFacts, nodes: Sequence[Node]
) -> Iterator[tuple[Header, _Judged]]:
    runs, cut = Completeness(evidence, Findings()), _cut(evidence, nodes)
    inputs, labels = BundleInputs(evidence), OwnLabels(policy.labels)
    observed = ObservedSteps(inputs, policy)
    anywhere = ShownContext(inputs, None, cut, False, policy, labels, observed)
    for header in (node.header for node in nodes) if policy.labels else ():
        check_time()
        case = case_of(header, anywhere) if header.judged.kind in kinds.STEPS else None
        labels.add(header, case, lacks_parent=any(r not in evidence.nodes for r in header.parents))
    if policy.labels:
        steps = [node.header for node in nodes if node.observed and node.kind in kinds.STEPS]
        partial = {one.ref for one in steps if not _follows_all_shown(one, evidence, runs)}
        labels.note_untraced([(one, observed.began(one.ref)) for one in steps], partial)
    repeated = RepeatedCalls(nodes if policy.totals else (), observed)
    for log in evidence.logs.values():
        whole_below = 0 if log in runs.resumed_at else runs.shown_below(log, log.partition)
        current, reach = Current(), LogReach(log, evidence, runs)
        totals = OwnTotals(policy.totals, reach, lost_entries=log in runs.resumed_at)
        judged: dict[int, _Judged] = {}
        for index, header in _as_they_ran(log, observed):
            check_time()
            core = header.core
            if core.kind in kinds.STEPS:
                known = replace(
                    anywhere,
                    current=current if index < whole_below else None,
                    in_whole_run=core.lineage in runs.whole,
                )
                step = StepAudit(header, known)
                # A step that is judged in another generation's log still counts in this one.
                counted = step.count(totals, index, repeated)
                if evidence.nodes[header.ref].log is log:
                    checks = [*counted, *step.checks(policy)]
                    if core.observed:
                        checks = [
                            one._replace(reason=observed.reworded(header, one.reason))
                            for one in checks
                        ]
                    short = [one.rule for one in checks if one.result != PASSED]
                    began = observed.began(header.ref) if core.observed and short else 0
                    judged[index] = checks, step.sums_read_by(short), began
            current.add(header, header.parents, evidence.header)
        yield from ((log.entries[index], judged[index]) for index in sorted(judged))


def _follows_all_shown(header: Header, evidence: ProvenFacts, runs: Completeness) -> bool:
    log = evidence.nodes[header.ref].log
    below = 0 if log is None else runs.shown_below(log, header.core.lineage)
    return log is not None and log.index_of[header.ref.id] < below


def _as_they_ran(log: Log, observed: ObservedSteps) -> list[tuple[int, Header]]:
    """In the log's order, but that an observed step comes at its own time, or first if undated."""
    latest, times = 0, {}
    for index, header in sorted(log.entries.items()):
        if header.core.observed and header.core.kind in kinds.STEPS:
            times[index] = observed.began(header.ref)
        else:
            times[index] = latest = max(latest, header.core.time)
    return [(index, log.entries[index]) for index in sorted(times, key=times.__getitem__)]


def _cut(evidence: ProvenFacts, parents_first: Sequence[Node]) -> set[Ref]:
    """What another partition's node carries is that partition's word, and not the owner's."""
    cut: set[Ref] = set()
    for header in (node.header for node in parents_first):
        if any(
            ref not in evidence.nodes or (ref in cut and ref.partition == header.ref.partition)
            for ref in header.parents
        ):
            cut.add(header.ref)
    return cut
