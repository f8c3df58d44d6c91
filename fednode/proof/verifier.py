"""The offline verifier: a bundle and a pinned manifest go in, and a report comes out.

Invariant: whatever the bundle holds, the result is a verdict. Only an unreadable file, a
wrong `expect`, a newer format, a limit or a want of memory raises.
docs/formats/bundle.md lists every check.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from os import PathLike
from typing import TYPE_CHECKING, BinaryIO, Unpack

from fednode.errors import BadFile, Untrusted
from fednode.files import StrPath, opened
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.limits.allowance import Raised, current, limited
from fednode.graph.names import own_lineage
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND, to_datetime
from fednode.graph.validate import MAX_TIME
from fednode.proof.anchors import read_anchor
from fednode.proof.erasures import check_erasures
from fednode.proof.report import INVALID, UNTRUSTED, VERIFIED, Report
from fednode.proof.rerun.decisions import check_decisions
from fednode.proof.timestamps.coverage import check_timestamps
from fednode.proof.timestamps.tokens import read_roots
from fednode.proof.verify.bundle import read_records, weigh
from fednode.proof.verify.completeness import Completeness
from fednode.proof.verify.continuity import check_age, check_since
from fednode.proof.verify.evidence import Evidence, Section
from fednode.proof.verify.expectations import Asked, Expected, Population, check_ancestry
from fednode.proof.verify.findings import Fault, Findings
from fednode.proof.verify.governance import Governance
from fednode.proof.verify.links import check_links, check_witnesses
from fednode.proof.verify.periods import openings, periods_of
from fednode.proof.verify.sections import Reader
from fednode.proof.verify.standing import Standing
from fednode.trust.federation import Federation, naming
from fednode.trust.heads import VerifiedHead

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


def verify(
    path: StrPath,
    *,
    trust: StrPath | Federation,
    since: StrPath | Sequence[StrPath] | None = None,
    timestamp_root: StrPath | None = None,
    limits: Raised | None = None,
    **asked: Unpack[Asked],
) -> Report:
    """`since` names anchors that were kept earlier. With `timestamp_root`, a file of certificates,
    each anchor needs a timestamp under one of them. `limits` raises what the bundle may cost.
    `Asked` has the other options.
    """
    return examine(
        path, trust=trust, since=since, timestamp_root=timestamp_root, limits=limits, **asked
    )[0]


def examine(
    path: StrPath,
    *,
    trust: StrPath | Federation,
    since: StrPath | Sequence[StrPath] | None = None,
    timestamp_root: StrPath | None = None,
    limits: Raised | None = None,
    **asked: Unpack[Asked],
) -> tuple[Report, Evidence]:
    """The report, and what it rests on. That is proven only if the report shows nodes."""
    federation = trust if isinstance(trust, Federation) else Federation.read(trust)
    kept, roots = read_anchors(since), read_roots(timestamp_root)
    expected = Expected.of(**asked)
    with limited(limits) as allowance, opened(path) as stream:
        try:
            weigh(stream, allowance)
            reading = read_bundle(stream, federation)
            return reading.judge(expected, kept, roots), reading.reader.evidence
        except OSError as error:
            raise BadFile(f"cannot read {path}: {error.strerror}") from error


def read_anchors(paths: StrPath | Sequence[StrPath] | None) -> list[bytes]:
    return list(map(read_anchor, [paths] if isinstance(paths, str | PathLike) else paths or ()))


def verify_stream(
    stream: BinaryIO,
    federation: Federation,
    *,
    since: Sequence[bytes] = (),
    roots: Sequence[Certificate] = (),
    **asked: Unpack[Asked],
) -> Report:
    expected = Expected.of(**asked)
    with limited():
        return read_bundle(stream, federation).judge(expected, since, roots)


@dataclass(frozen=True)
class Reading:
    """The first half of a verification: each record is checked against the head of its section."""

    pinned: Federation
    reader: Reader
    findings: Findings
    cut_short: bool

    @property
    def is_sound(self) -> bool:
        """So far. Only `judge` gives a verdict."""
        return self.findings.verdict == VERIFIED

    def judge(
        self, expected: Expected, since: Sequence[bytes] = (), roots: Sequence[Certificate] = ()
    ) -> Report:
        """The second half, for one call only: it adds to the findings."""
        reader, findings = self.reader, self.findings
        findings.demand = expected.demand
        if self.cut_short:
            convicted = reader.fork.larger.origin if reader.fork else None
            return Report(findings.verdict, findings.failures, convicted=convicted)
        if findings.verdict != UNTRUSTED:
            for note in since:
                check_since(_kept(note, self.pinned, reader.federation), reader.evidence, findings)
            if expected.not_before is not None:
                check_age(_true_as_of(reader.evidence), expected.not_before, findings)
        return _judge(reader.evidence, reader.federation, expected, roots, findings)


def read_bundle(stream: BinaryIO, federation: Federation) -> Reading:
    findings = Findings()
    reader = Reader(federation, findings)
    try:
        reader.read(read_records(stream, current()))
    except Fault as fault:
        findings.invalid(fault.code, fault.ref, str(fault))
        return Reading(federation, reader, findings, cut_short=True)
    return Reading(federation, reader, findings, cut_short=False)


def _kept(note: bytes, pinned: Federation, extended: Federation) -> VerifiedHead:
    """By the pin first, so that a later manifest cannot disown an anchor that the auditor holds."""
    with naming("the anchor to extend"):
        with suppress(Untrusted):
            return pinned.check_head(note)
        return extended.check_head(note)


def _true_as_of(evidence: Evidence) -> datetime | None:
    earlier = openings(evidence)
    anchored = [one for one in evidence.sections if one.census is not None and one not in earlier]
    dated = [one for one in anchored or evidence.sections if one.witnessed]
    times = [time for section in dated if (time := _time_of(section)) is not None]
    return to_datetime(min(*times, MAX_TIME)) if dated and len(times) == len(dated) else None


def _judge(
    evidence: Evidence,
    federation: Federation,
    expected: Expected,
    roots: Sequence[Certificate],
    findings: Findings,
) -> Report:
    tops = sorted({top for section in evidence.sections for top in section.listings})
    if findings.verdict == UNTRUSTED:
        # The nodes that they open may be under the head that was not vouched for.
        evidence.histories.clear()
    elif not (evidence.nodes or tops):
        findings.invalid("proves-nothing", None, "the bundle shows no node and lists no run")
    governed = _note_governance(evidence, expected, findings)
    missing = check_links(evidence, governed, findings)
    check_erasures(evidence, findings)
    governance = Governance(evidence, findings)
    runs = Completeness(evidence, findings)
    population = Population(federation, runs, findings)
    required = governance.require(expected.governance, findings)
    complete = {header.ref for headers in runs.whole.values() for header in headers}
    for target in expected.whole:
        if isinstance(target, Ref):
            complete |= check_ancestry(target, evidence, runs, findings)
            required.add(target)
        else:
            required |= population.require_whole(target)
    standing = Standing(evidence, complete | required, required)
    decisions = check_decisions(evidence, runs, standing, findings)
    timestamps = check_timestamps(evidence, roots, findings)
    periods = periods_of(evidence, expected.bounds, population.answering(expected.runs), findings)
    if findings.verdict in (INVALID, UNTRUSTED):
        return Report(findings.verdict, findings.failures)

    for lineage in expected.runs:
        population.require_list(lineage)
    for lineage in expected.absent:
        population.require_absent(lineage)
    check_witnesses(evidence, required, findings)
    standing.note_selection(findings)
    unasked = _unasked(decisions.policies, tops, expected)
    asked = sorted({*tops, *expected.runs, *expected.absent} - unasked)
    listed_under = [lineage for lineage in asked if population.is_listed(lineage)]
    settles = listed_under or (runs.listed and not runs.resumed_at)
    if findings.verdict == VERIFIED and not (evidence.nodes or settles):
        # Its only claim is a list, which the partitions that it speaks for cannot settle.
        for lineage in tops:
            population.require_list(lineage)
    whole = {
        lineage: headers
        for lineage, headers in sorted(runs.whole.items())
        if lineage not in unasked
        and not runs.began_before_gap(evidence.nodes[headers[0].ref].log, lineage)
    }
    closed = _closed(whole)
    anchored = [section for section in evidence.sections if section.census is not None]
    not_checked = findings.not_checked
    unallowed = replace(expected.demand, allow=frozenset())
    return Report(
        findings.verdict,
        findings.failures,
        not_checked,
        nodes=_nodes(evidence),
        as_of=_true_as_of(evidence),
        anchors=_in_order(s.log.heads[s.heads[0].size] for s in anchored),
        heads=_in_order(head for log in evidence.logs.values() for head in log.heads.values()),
        listed={name: run for name, run in sorted(runs.listed.items()) if name not in unasked},
        runs=list(whole),
        closed=closed,
        missing=missing,
        decisions=decisions.count,
        rechecked_refs=frozenset(map(str, decisions.same)),
        policies={
            partition: [str(Ref(partition, id)) if id else "" for id in ids]
            for partition, ids in sorted(decisions.policies.items())
            if ids
        },
        allowed=sorted({one.code for one in not_checked if unallowed.refuses(one.code)}),
        timestamps=timestamps,
        unread_timestamp=not roots and any(section.tokens for section in evidence.sections),
        listed_under=listed_under,
        periods=periods,
        absent=[lineage for lineage in listed_under if population.is_absent(lineage)],
        last_outcomes=_last_outcomes(whole, closed),
        not_started=sorted(population.not_started),
        governance=governance,
        governed=governance.subjects(expected.governance),
    )


def _unasked(deciders: Iterable[str], tops: Collection[str], expected: Expected) -> set[str]:
    """The list of policies comes with every decision, so it is no run to report on."""
    lists = {own_lineage(one, kinds.POLICY) for one in deciders if one not in tops}
    return lists.difference(expected.runs, expected.absent, expected.whole)


def _nodes(evidence: Evidence) -> list[Node]:
    """In the bundle's order, except that a node waits for its parents."""
    listed: dict[Ref, Node] = {}
    pending = list(reversed(evidence.nodes.values()))
    while pending:
        node = pending.pop()
        header = node.header
        if header.ref in listed:
            continue
        waiting = [
            evidence.nodes[p] for p in node.parents if p not in listed and p in evidence.nodes
        ]
        if waiting:
            pending += (node, *reversed(waiting))
        else:
            listed[header.ref] = Node(
                header, node.fields, index=node.index, outcome=node.outcome, erased=node.erased
            )
    return list(listed.values())


def _time_of(section: Section) -> int | None:
    own = section.heads[0]
    if section.census is not None and not own.quorum:
        return section.census.core.time
    # A later head's cosignatures do not date an old census, and its own time is the owner's word.
    heads = section.heads if section.census is None else [own]
    times = (head.as_of * SECOND for head in heads if head.has_quorum and head.as_of is not None)
    return min(times, default=None)


def _in_order(heads: Iterable[VerifiedHead]) -> list[VerifiedHead]:
    distinct = {(head.partition, head.generation, head.size): head for head in heads}
    return [distinct[key] for key in sorted(distinct)]


def _closed(whole: Mapping[str, list[Header]]) -> dict[str, str]:
    closed: dict[str, str] = {}
    for lineage, headers in whole.items():
        for core in (header.core for header in headers):
            if core.kind in (kinds.CLOSE, kinds.REPLY):
                closed.setdefault(lineage, core.close.status or core.reply.status)
    return closed


def _last_outcomes(whole: Mapping[str, list[Header]], closed: Collection[str]) -> dict[str, str]:
    return {
        lineage: header.core.outcome.status
        for lineage, headers in whole.items()
        if lineage not in closed
        for header in headers
        if header.core.kind == kinds.OUTCOME
    }


def _note_governance(evidence: Evidence, expected: Expected, findings: Findings) -> set[Ref]:
    """Returns the nodes that the note speaks for."""
    governed = {ref for ref in expected.governance if ref in evidence.nodes}
    if evidence.histories:
        governed.update(
            ref
            for ref, node in evidence.nodes.items()
            if node.header.envelope.history in evidence.histories
        )
    for ref in sorted(governed):
        findings.gap("governance", ref, owner="its owners")
    return governed
