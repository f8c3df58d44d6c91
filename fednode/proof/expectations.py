"""What the auditor asked for, and which of the shown nodes answer no such question."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import check_lineage, delegated_lineage
from fednode.graph.refs import Ref, is_meant_as_ref
from fednode.graph.times import SECOND
from fednode.proof.completeness import Completeness, under
from fednode.proof.evidence import Evidence
from fednode.proof.findings import Findings
from fednode.trust.federation import Federation
from fednode.trust.history import prefixes_of

Target = Ref | str
_WITH_RESULT = (kinds.PROMPT, kinds.TOOL, kinds.DELEGATION)

Given = str | Sequence[str] | None


@dataclass(frozen=True)
class Expected:
    whole: list[Target]
    runs: list[str]
    absent: list[str]
    governance: list[Ref]

    @classmethod
    def of(cls, whole: Given, runs: Given, absent: Given, governance: Given) -> Expected:
        refs = [Ref.parse(text) for text in _texts(governance)]
        return cls(parse_targets(whole), _lineages(runs), _lineages(absent), refs)


def parse_targets(given: Given) -> list[Target]:
    return [Ref.parse(one) if is_meant_as_ref(one) else check_lineage(one) for one in _texts(given)]


def _texts(given: Given) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


def _lineages(given: Given) -> list[str]:
    if any(map(is_meant_as_ref, _texts(given))):
        raise InvalidInput("a list of runs, or an absence, is expected of a lineage, not of a ref")
    return [check_lineage(text) for text in _texts(given)]


def check_ancestry(target: Ref, evidence: Evidence, findings: Findings) -> set[Ref]:
    """Returns the target and its ancestors."""
    seen, pending = {target}, [target]
    while pending:
        ref = pending.pop()
        node = evidence.nodes.get(ref)
        if node is None:
            what = "the expected node" if ref == target else f"an ancestor of {target}"
            findings.insufficient("missing-node", ref, f"{what} is not in the bundle")
            continue
        if node.header.core.kind in _WITH_RESULT and node.outcome is None:
            message = "a step's outcome is not shown, and only a whole run proves that it has none"
            findings.unchecked("outcome", ref, message)
        pending += (parent for parent in node.parents if parent not in seen)
        seen.update(node.parents)
    return seen


class Population:
    """The runs under a lineage, across all the partitions that may hold one."""

    def __init__(self, federation: Federation, runs: Completeness, findings: Findings) -> None:
        self.not_started: set[str] = set()
        self._federation = federation
        self._runs = runs
        self._findings = findings
        self._listed, self._whole = sorted(runs.listed), sorted(runs.whole)
        self._lacking = sorted(runs.lacking)
        self._unlisted = sorted(runs.lacking.keys() - runs.listed.keys())

    def is_listed(self, target: str) -> bool:
        return not (any(self._unproven(target)) or under(self._unlisted, target))

    def is_absent(self, target: str) -> bool:
        return self.is_listed(target) and not under(self._listed, target)

    def require_list(self, target: str) -> None:
        self._require_censuses(target)
        for lineage in under(self._unlisted, target):
            message = f"{lineage} is newer than the census, which therefore does not list it"
            self._findings.insufficient("incomplete-list", None, message)

    def require_absent(self, target: str) -> None:
        self._require_censuses(target)
        if found := under(self._listed, target) + under(self._unlisted, target):
            message = f"{target} is not absent: the run {found[0]} exists"
            self._findings.insufficient("not-absent", None, message)

    def require_whole(self, target: str) -> set[Ref]:
        """Returns the nodes of the runs that are whole."""
        proven = self._require_censuses(target)
        lacking, whole = under(self._lacking, target), under(self._whole, target)
        for lineage in lacking:
            self._findings.insufficient("incomplete-run", None, self._runs.lacking[lineage])
        if proven and not (whole or lacking):
            message = f"the census proves that {target} has no run"
            self._findings.insufficient("no-such-run", None, message)
        self._follow_delegations(whole)
        return {header.ref for lineage in whole for header in self._runs.whole[lineage]}

    def _require_censuses(self, target: str) -> bool:
        unproven = list(self._unproven(target))
        for code, message in unproven:
            self._findings.insufficient(code, None, message)
        return not unproven

    def _unproven(self, target: str) -> Iterator[tuple[str, str]]:
        federation = self._federation
        asked = {partition: partition for partition in federation.partitions_under(target)}
        # A partition that has been removed still answers for what it held.
        asked.update((p, target) for p in prefixes_of(target) if federation.may_hold(p, target))
        if not asked:
            yield "no-census", f"no partition in the manifest owns {target}"
        for partition, lineage in sorted(asked.items()):
            if self._runs.census_of(partition, lineage) is not None:
                continue
            if partition in self._runs.across_gap:
                message = f"{partition} was recovered, and its new log does not hold all of the old"
                yield "generation-gap", message
            else:
                message = f"the bundle has no witnessed census proof of {lineage} from {partition}"
                yield "no-census", message

    def _follow_delegations(self, start: Sequence[str]) -> None:
        runs, seen, pending = self._runs, set(start), list(start)
        while pending:
            for header in runs.whole[pending.pop()]:
                if header.core.kind != kinds.DELEGATION:
                    continue
                work = delegated_lineage(header.core.delegation.to, header.ref.id)
                if work in seen:
                    continue
                seen.add(work)
                whole, lacking = under(self._whole, work), under(self._lacking, work)
                pending += (lineage for lineage in whole if lineage not in start)
                for lineage in lacking:
                    self._findings.insufficient("incomplete-run", None, runs.lacking[lineage])
                if work in whole or lacking:
                    continue
                if self.is_absent(work) and self._is_newer(work, header):
                    self.not_started.add(work)
                else:
                    message = f"the work under a delegation, {work}, is not shown whole"
                    self._findings.unchecked("delegation-not-followed", header.ref, message)

    def _is_newer(self, work: str, delegation: Header) -> bool:
        """A census from before the delegation cannot say that its work never started."""
        section = self._runs.census_of(delegation.core.delegation.to, work)
        if section is None or section.census is None:
            return False
        cosigned = section.heads[0].as_of or 0
        return max(section.census.core.time // SECOND, cosigned) >= delegation.core.time // SECOND


def relied_on(header: Header) -> Iterator[Ref]:
    """Beside its parents, the nodes that a decision is made again from."""
    decision = header.judged.decision
    if decision.policy:
        yield header.local(decision.policy)
    yield from (header.local(cite.id) for cite in decision.cites[:])
    if header.under is not None:
        yield header.under


def note_selection(evidence: Evidence, complete: set[Ref], findings: Findings) -> None:
    """What a disclosure brings along for the `complete` nodes is no selection of its own."""
    rest = {ref: node for ref, node in evidence.nodes.items() if ref not in complete}
    if not rest:
        return
    brought = set(complete)
    brought.update(
        ref
        for ref, node in rest.items()
        if node.header.core.kind == kinds.OUTCOME and node.parents[0] in complete
    )
    # An erasure goes with its subject.
    subjects = {
        ref: node.parents[0] if node.header.core.kind == kinds.ERASURE else ref
        for ref, node in rest.items()
    }
    unexplained = set(subjects.values()) - brought
    for ref, node in evidence.nodes.items():
        if unexplained and ref in brought:
            unexplained.difference_update(relied_on(node.header))
            unexplained.difference_update(p for p in node.parents if p.partition != ref.partition)
    message = (
        "the owner selected nodes outside any whole run or expected ancestry, "
        "and may have left out others like them"
    )
    for ref, subject in subjects.items():
        if subject in unexplained:
            findings.unchecked("selection", ref, message)
