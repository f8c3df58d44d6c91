"""What the auditor asked for, and whether the bundle holds it."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, same_but_for_case
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND
from fednode.proof.trusted_core.completeness import Completeness, under
from fednode.proof.trusted_core.evidence import ProvenFacts, Section
from fednode.proof.trusted_core.findings import Demand, Findings
from fednode.proof.trusted_core.periods import Bounds
from fednode.trust.federation import Federation
from fednode.trust.history import prefixes_of

_HEX = re.compile("[0-9a-f]{4,}")

Target = Ref | str
_WITH_RESULT = (kinds.PROMPT, kinds.TOOL, kinds.DELEGATION)


@dataclass(frozen=True)
class Expected:
    """By default, only that the bundle is authentic and that its own claims are true."""

    # Refs with their ancestry, and lineages with every node.
    whole: Sequence[Target] = ()
    # The whole list of the runs under these lineages, and proof that these have none.
    runs: Sequence[str] = ()
    absent: Sequence[str] = ()
    # Every governance event behind these nodes.
    governance: Sequence[Ref] = ()
    not_before: datetime | None = None
    demand: Demand = field(default_factory=Demand)
    # The period that the lists in `runs` must cover.
    bounds: Bounds = field(default_factory=Bounds)


def check_ancestry(
    target: Ref, evidence: ProvenFacts, runs: Completeness, findings: Findings
) -> set[Ref]:
    """Returns the target and its ancestors."""
    if target not in evidence.nodes:
        findings.insufficient("missing-node", target)
        return set()
    seen, pending = {target}, [target]
    while pending:
        ref = pending.pop()
        node = evidence.nodes.get(ref)
        if node is None:
            findings.gap("missing-node", ref, str(target))
            continue
        kind, lineage = node.header.kind, node.header.lineage
        if kind in _WITH_RESULT and node.outcome is None and lineage not in runs.whole:
            findings.gap("outcome", ref)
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
        censuses = self._censuses(target).values()
        sound = (one is not None and one.log not in self._runs.resumed_at for one in censuses)
        return bool(censuses) and all(sound) and not under(self._unlisted, target)

    def is_absent(self, target: str) -> bool:
        return self.is_listed(target) and not under(self._listed, target)

    def answering(self, targets: Sequence[str]) -> list[tuple[str, Section]]:
        """Each lineage that a partition lists for the targets, with its newest census."""
        found = (pair for target in targets for pair in self._censuses(target).items())
        return [(lineage, section) for (_, lineage), section in found if section is not None]

    def require_list(self, target: str) -> None:
        self._require_censuses(target)
        for lineage in under(self._unlisted, target):
            self._findings.insufficient("incomplete-list", None, lineage, self._owner(lineage))

    def require_absent(self, target: str) -> None:
        self._require_censuses(target)
        meant = same_but_for_case(target, self._listed + self._unlisted) or target
        for top in dict.fromkeys((target, meant)):
            if found := under(self._listed, top) + under(self._unlisted, top):
                detail = f"{top} holds the run {found[0]}"
                self._findings.insufficient("not-absent", None, detail, self._owner(found[0]))

    def require_whole(self, target: str) -> list[str]:
        """Returns the runs that are whole."""
        lacking, whole = under(self._lacking, target), under(self._whole, target)
        # What a gap means for one run is said of its nodes.
        proven = self._require_censuses(target, one_run=whole == [target])
        self._note_lacking(lacking)
        if proven and not (whole or lacking):
            code, detail = "no-such-run", target
            if meant := same_but_for_case(target, self._listed):
                detail = f"{target} (did you mean {meant}?)"
            if not self.is_absent(target):
                code, detail = "incomplete-run", f"nothing is left of {target} since a recovery"
            self._findings.insufficient(code, None, detail, self._owner(target))
        self._follow_delegations(whole)
        return whole

    def _note_lacking(self, lineages: Sequence[str]) -> None:
        for lineage in lineages:
            why = self._runs.lacking[lineage]
            self._findings.insufficient("incomplete-run", None, why, self._owner(lineage))

    def _owner(self, lineage: str) -> str:
        holders = (one for one in prefixes_of(lineage) if self._federation.may_hold(one, lineage))
        return max(holders, key=len, default="")

    def _require_censuses(self, target: str, *, one_run: bool = False) -> bool:
        censuses = self._censuses(target)
        if not censuses and _HEX.fullmatch(target):
            raise InvalidInput(
                f"{target} looks like the start of a ref, which another node could share",
                remedy="Give the whole ref, as `fednode verify --json` prints it, or a lineage.",
            )
        if not censuses:
            detail = f"{target}, which no partition in your manifest owns"
            self._findings.insufficient("no-census", None, detail)
        for (partition, lineage), section in censuses.items():
            if section is None:
                self._findings.insufficient("no-census", None, lineage, partition)
            elif section.log in self._runs.resumed_at and not one_run:
                detail = f"this file does not prove which runs there were under {lineage}"
                self._findings.gap("generation-gap", None, detail, partition)
        return bool(censuses) and all(censuses.values())

    def _censuses(self, target: str) -> dict[tuple[str, str], Section | None]:
        """By each partition that has to answer, and the lineage that it has to answer for."""
        federation = self._federation
        asked = {partition: partition for partition in federation.partitions_under(target)}
        # A partition that has been removed still answers for what it held.
        asked.update((p, target) for p in prefixes_of(target) if federation.may_hold(p, target))
        return {pair: self._runs.census_of(*pair) for pair in sorted(asked.items())}

    def _follow_delegations(self, start: Sequence[str]) -> None:
        runs, seen, pending = self._runs, set(start), list(start)
        while pending:
            for header in runs.whole[pending.pop()]:
                if header.kind != kinds.DELEGATION:
                    continue
                work = delegated_lineage(header.core.delegation.to, header.ref.id)
                if work in seen:
                    continue
                seen.add(work)
                whole, lacking = under(self._whole, work), under(self._lacking, work)
                pending += (lineage for lineage in whole if lineage not in start)
                self._note_lacking(lacking)
                if work in whole or lacking:
                    continue
                if self.is_absent(work) and self._is_newer(work, header):
                    self.not_started.add(work)
                else:
                    delegate = header.core.delegation.to
                    self._findings.gap("delegation-not-followed", header.ref, work, delegate)

    def _is_newer(self, work: str, delegation: Header) -> bool:
        """A census from before the delegation cannot say that its work never started."""
        section = self._runs.census_of(delegation.core.delegation.to, work)
        if section is None or section.census is None:
            return False
        cosigned = section.heads[0].as_of or 0
        return max(section.census.core.time // SECOND, cosigned) >= delegation.core.time // SECOND


def relied_on(header: Header) -> Iterator[Ref]:
    """Beside its parents and its policy, the nodes that a decision is made again from."""
    yield from (header.local(cite.id) for cite in header.judged.decision.cites[:])
    if header.under is not None:
        yield header.under


def note_selection(evidence: ProvenFacts, complete: Container[Ref], findings: Findings) -> None:
    """What a disclosure brings along for the complete nodes is no selection of its own."""
    nodes = evidence.nodes
    rest = {ref: node for ref, node in nodes.items() if ref not in complete}
    if not rest:
        return
    brought = {
        ref
        for ref, node in nodes.items()
        if ref not in rest
        or node.header.kind in (kinds.RECOVERY, kinds.CENSUS, kinds.TOTAL)
        or (node.header.kind == kinds.OUTCOME and node.parents[0] in complete)
    }
    pending = list(brought)
    while pending:
        header = nodes[pending.pop()].header
        policy = header.local(header.judged.decision.policy)
        for ref in (*header.parents, *relied_on(header), policy):
            if ref in rest and ref not in brought:
                brought.add(ref)
                pending.append(ref)
    for ref, node in rest.items():
        # An erasure goes with its subject.
        subject = node.parents[0] if node.header.kind == kinds.ERASURE else ref
        if subject not in brought:
            findings.gap("selection", ref)
