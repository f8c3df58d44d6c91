"""Decides whether a bundle is authentic, and as complete as the auditor required.

    judge(Reader(stream, pinned_manifest), Expected(...)).verdict

Invariant: this package imports no rule, engine or wording. docs/design/architecture.md lists all
that it does import, in reading order.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from fednode.errors import Untrusted
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND, to_datetime
from fednode.graph.validate import MAX_TIME
from fednode.proof.trusted_core.completeness import Completeness, NodeSet
from fednode.proof.trusted_core.continuity import check_age, check_since
from fednode.proof.trusted_core.evidence import ProvenFacts, Section
from fednode.proof.trusted_core.expectations import (
    Expected,
    Population,
    check_ancestry,
    note_selection,
)
from fednode.proof.trusted_core.findings import INVALID, UNTRUSTED, VERIFIED, Findings
from fednode.proof.trusted_core.governance import Governance
from fednode.proof.trusted_core.links import check_links, check_witnesses
from fednode.proof.trusted_core.periods import Period, openings, periods_of
from fednode.proof.trusted_core.sections import Reader
from fednode.proof.trusted_core.spool import SpooledHeader
from fednode.trust.federation import Federation, naming
from fednode.trust.heads import VerifiedHead


@dataclass(frozen=True)
class Judgement:
    """Under `invalid` or `untrusted`, nothing in it is proven."""

    verdict: str
    runs: Completeness
    governance: Governance
    # The nodes of whole runs and of required ancestries, and those that were asked for by name.
    complete: Container[Ref]
    required: Container[Ref]
    # Parents that the bundle lacks.
    missing: set[Ref] = field(default_factory=set)
    # The runs that are shown with every node.
    whole: dict[str, list[SpooledHeader]] = field(default_factory=dict)
    # The lineages under which no run is left out, and those of them that have none.
    listed_under: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    # The delegated runs that a census proves absent.
    not_started: list[str] = field(default_factory=list)
    periods: list[Period] = field(default_factory=list)
    as_of: datetime | None = None


def judge(reader: Reader, expected: Expected, since: Sequence[bytes] = ()) -> Judgement:
    """`since` are anchors that the auditor kept. Call it once: it adds to the reader's findings."""
    evidence, findings = reader.evidence, reader.findings
    findings.demand = expected.demand
    if reader.fault:
        nothing = ProvenFacts()
        runs, governance = Completeness(nothing, findings), Governance(nothing, findings)
        return Judgement(INVALID, runs, governance, set(), set())
    if findings.verdict != UNTRUSTED:
        for note in since:
            check_since(_kept(note, reader.pinned, reader.federation), evidence, findings)
        if expected.not_before is not None:
            check_age(_true_as_of(evidence), expected.not_before, findings)

    tops = sorted({top for section in evidence.sections for top in section.listings})
    if findings.verdict == UNTRUSTED:
        # The nodes that they open may be under the head that was not vouched for.
        evidence.histories.clear()
    elif not (evidence.nodes or tops):
        findings.invalid("proves-nothing", None, "the bundle shows no node and lists no run")
    missing = check_links(evidence, _note_governance(evidence, expected, findings), findings)
    governance = Governance(evidence, findings)
    runs = Completeness(evidence, findings)
    population = Population(reader.federation, runs, findings)
    required, complete = NodeSet(evidence, runs), NodeSet(evidence, runs)
    required.refs |= governance.require(expected.governance, findings)
    complete.lineages.update(runs.whole)
    for target in expected.whole:
        if isinstance(target, Ref):
            complete.refs |= check_ancestry(target, evidence, runs, findings)
            required.refs.add(target)
        else:
            required.lineages.update(population.require_whole(target))
    complete.refs |= required.refs
    periods = periods_of(evidence, expected.bounds, population.answering(expected.runs), findings)
    if findings.verdict in (INVALID, UNTRUSTED):
        return Judgement(findings.verdict, runs, governance, complete, required)

    for lineage in expected.runs:
        population.require_list(lineage)
    for lineage in expected.absent:
        population.require_absent(lineage)
    check_witnesses(evidence, required, findings)
    note_selection(evidence, complete, findings)
    asked = sorted({*tops, *expected.runs, *expected.absent})
    listed_under = [lineage for lineage in asked if population.is_listed(lineage)]
    settles = listed_under or (runs.listed and not runs.resumed_at)
    if findings.verdict == VERIFIED and not (evidence.nodes or settles):
        # Its only claim is a list, which the partitions that it speaks for cannot settle.
        for lineage in tops:
            population.require_list(lineage)
    whole = {
        lineage: headers
        for lineage, headers in sorted(runs.whole.items())
        if not runs.began_before_gap(evidence.nodes[headers[0].ref].log, lineage)
    }
    return Judgement(
        findings.verdict,
        runs,
        governance,
        complete,
        required,
        missing=missing,
        whole=whole,
        listed_under=listed_under,
        absent=[lineage for lineage in listed_under if population.is_absent(lineage)],
        not_started=sorted(population.not_started),
        periods=periods,
        as_of=_true_as_of(evidence),
    )


def _kept(note: bytes, pinned: Federation, extended: Federation) -> VerifiedHead:
    """By the pin first, so that a later manifest cannot disown an anchor that the auditor holds."""
    with naming("the anchor to extend"):
        with suppress(Untrusted):
            return pinned.check_head(note)
        return extended.check_head(note)


def _true_as_of(evidence: ProvenFacts) -> datetime | None:
    earlier = openings(evidence)
    anchored = [one for one in evidence.sections if one.census is not None and one not in earlier]
    dated = [one for one in anchored or evidence.sections if one.witnessed]
    times = [time for section in dated if (time := time_of(section)) is not None]
    return to_datetime(min(*times, MAX_TIME)) if dated and len(times) == len(dated) else None


def time_of(section: Section) -> int | None:
    own = section.heads[0]
    if section.census is not None and not own.quorum:
        return section.census.core.time
    # A later head's cosignatures do not date an old census, and its own time is the owner's word.
    heads = section.heads if section.census is None else [own]
    times = (head.as_of * SECOND for head in heads if head.has_quorum and head.as_of is not None)
    return min(times, default=None)


def _note_governance(evidence: ProvenFacts, expected: Expected, findings: Findings) -> set[Ref]:
    """Returns the nodes that the note speaks for."""
    governed = {ref for ref in expected.governance if ref in evidence.nodes}
    if evidence.histories:
        governed.update(
            ref
            for ref, node in evidence.nodes.items()
            if node.header.traits.history in evidence.histories
        )
    for ref in sorted(governed):
        findings.gap("governance", ref, owner="its owners")
    return governed
