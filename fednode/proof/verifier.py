"""The offline verifier: a bundle and a pinned manifest go in, and a report comes out.

Invariant: whatever the bundle holds, the result is a verdict. Only an unreadable file, a
wrong `expect`, a newer format, a limit or a want of memory raises.
docs/formats/bundle.md lists every check.

Invariant: `trusted_core/` decides authenticity and completeness, and what is added here can only
make its verdict worse. `BundleReading.judge` is where the two meet.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from os import PathLike
from typing import TYPE_CHECKING, BinaryIO, Unpack

from fednode.errors import BadFile
from fednode.files import StrPath, opened
from fednode.graph import kinds
from fednode.graph.fields.large_json import check_in_pieces
from fednode.graph.limits.allowance import Raised, limited
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.proof.anchors import read_anchor
from fednode.proof.asked import Asked, expected_of
from fednode.proof.bundle import weigh
from fednode.proof.damage import locate
from fednode.proof.forks import Conviction, convict
from fednode.proof.governance_lists import GovernanceLists
from fednode.proof.rerun.decisions import Decisions, check_decisions
from fednode.proof.rerun.standing import Standing
from fednode.proof.rerun.unjudged_nodes import check_erasures, check_subjects
from fednode.proof.timestamps.coverage import check_timestamps
from fednode.proof.timestamps.tokens import read_roots
from fednode.proof.trusted_core.evidence import ProvenFacts, Shown
from fednode.proof.trusted_core.expectations import Expected
from fednode.proof.trusted_core.findings import INVALID, UNTRUSTED, VERIFIED, Findings, worst
from fednode.proof.trusted_core.sections import NotInLog, Reader
from fednode.proof.trusted_core.spool import SpooledHeader
from fednode.proof.trusted_core.verdict import Judgement, judge
from fednode.proof.verification_report import Report, ShownNodes
from fednode.proof.wording import in_words
from fednode.proof.workers import Workers
from fednode.trust.federation import Federation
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
    """Verifies a bundle offline. Also takes `expect=`, `allow=` and `strict=`.

    `since` names anchors that were kept earlier. With `timestamp_root`, a file of certificates,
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
) -> tuple[Report, ProvenFacts]:
    """The report, and what it rests on. That is proven only if the report shows nodes."""
    federation = trust if isinstance(trust, Federation) else Federation.read(trust)
    kept, roots = read_anchors(since), read_roots(timestamp_root)
    expected = expected_of(**asked)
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
    expected = expected_of(**asked)
    with limited():
        return read_bundle(stream, federation).judge(expected, since, roots)


def read_bundle(stream: BinaryIO, federation: Federation) -> BundleReading:
    with Workers() as workers:
        reader = Reader(stream, federation, check_in_pieces, convict, workers.spread)
    located = None
    if isinstance(reader.fault, NotInLog):
        earlier = (node.header for node in reader.evidence.nodes.values())
        located = locate(reader.fault.section, earlier, reader.unread())
    return BundleReading(reader, located)


@dataclass(frozen=True)
class BundleReading:
    """The first half of a verification: each record is checked against the head of its section."""

    reader: Reader
    # For a failed inclusion proof, what was altered and in which node, if that could be found.
    damage: tuple[str, Ref | None] | None

    @property
    def is_sound(self) -> bool:
        """So far. Only `judge` gives a verdict."""
        return self.reader.findings.verdict == VERIFIED

    def judge(
        self, expected: Expected, since: Sequence[bytes] = (), roots: Sequence[Certificate] = ()
    ) -> Report:
        """The second half, for one call only."""
        core, evidence = judge(self.reader, expected, since), self.reader.evidence
        if self.reader.fault:
            return self._cut_short(core.verdict)

        # These checks get findings of their own, and never the core's.
        added = Findings()
        added.demand = expected.demand
        check_subjects(evidence, added)
        check_erasures(evidence, added)
        standing = Standing(evidence, core.complete, core.required)
        with Workers() as workers:
            decisions = check_decisions(evidence, core.runs, standing, added, workers.spread)
        timestamps = check_timestamps(evidence, roots, added)
        verdict = worst(core.verdict, added.verdict)

        noted = (*self.reader.findings.noted.items(), *added.noted.items())
        failures, not_checked = in_words(noted, expected.demand)
        if verdict in (INVALID, UNTRUSTED):
            return Report(verdict, failures)
        unread = not roots and any(section.tokens for section in evidence.sections)
        report = Report(
            verdict, failures, not_checked, timestamps=timestamps, unread_timestamp=unread
        )
        return _with_what_is_proven(report, evidence, core, decisions, expected)

    def _cut_short(self, verdict: str) -> Report:
        findings, fault = self.reader.findings, self.reader.fault
        if self.damage:
            message, ref = self.damage
            located = Findings()
            located.invalid("inclusion", ref, message)
            others = {one: refs for one, refs in findings.noted.items() if one.code != "inclusion"}
            noted = others | located.noted
        else:
            noted = findings.noted
        failures, _ = in_words(noted.items(), findings.demand)
        convicted = fault.origin if isinstance(fault, Conviction) else None
        return Report(verdict, failures, convicted=convicted)


def _with_what_is_proven(
    report: Report, evidence: ProvenFacts, core: Judgement, decisions: Decisions, expected: Expected
) -> Report:
    tops = {top for section in evidence.sections for top in section.listings}
    unasked = _unasked(decisions.policies, tops, expected)
    whole = {name: headers for name, headers in core.whole.items() if name not in unasked}
    closed = _closed(whole)
    anchored = [section for section in evidence.sections if section.census is not None]
    governance = GovernanceLists(evidence, core.governance)
    unallowed = replace(expected.demand, allow=frozenset())
    return replace(
        report,
        nodes=ShownNodes(_parents_first(evidence)),
        as_of=core.as_of,
        anchors=_in_order(s.log.heads[s.heads[0].size] for s in anchored),
        heads=_in_order(head for log in evidence.logs.values() for head in log.heads.values()),
        listed={name: run for name, run in sorted(core.runs.listed.items()) if name not in unasked},
        runs=list(whole),
        closed=closed,
        missing=core.missing,
        decisions=decisions.count,
        made_again=decisions.same,
        policies={
            partition: [str(Ref(partition, id)) if id else "" for id in ids]
            for partition, ids in sorted(decisions.policies.items())
            if ids
        },
        allowed=sorted({one.code for one in report.not_checked if unallowed.refuses(one.code)}),
        totals=decisions.totals.sums,
        sums={str(ref): sums for ref, sums in _sums(evidence, decisions).items()},
        listed_under=[lineage for lineage in core.listed_under if lineage not in unasked],
        periods=core.periods,
        absent=[lineage for lineage in core.absent if lineage not in unasked],
        last_outcomes=_last_outcomes(whole, closed),
        not_started=core.not_started,
        governance=governance,
        governed=governance.subjects(expected.governance),
    )


def _sums(evidence: ProvenFacts, decisions: Decisions) -> dict[Ref, Mapping[str, Decimal]]:
    opened = {ref: node.sums for ref, node in evidence.nodes.items() if node.sums}
    return {**opened, **decisions.totals.known}


def _unasked(deciders: Iterable[str], tops: Collection[str], expected: Expected) -> set[str]:
    """The list of policies comes with every decision, so it is no run to report on."""
    lists = {own_lineage(one, kinds.POLICY) for one in deciders if one not in tops}
    return lists.difference(expected.runs, expected.absent, expected.whole)


def _parents_first(evidence: ProvenFacts) -> list[Shown]:
    """In the bundle's order, except that a node waits for its parents."""
    listed: list[Shown] = []
    pending = list(reversed(evidence.nodes.values()))
    while pending:
        node = pending.pop()
        if node.is_listed:
            continue
        parents = map(evidence.nodes.get, reversed(node.parents))
        if waiting := [parent for parent in parents if parent and not parent.is_listed]:
            pending += (node, *waiting)
        else:
            node.is_listed = True
            listed.append(node)
    return listed


def _in_order(heads: Iterable[VerifiedHead]) -> list[VerifiedHead]:
    distinct = {(head.partition, head.generation, head.size): head for head in heads}
    return [distinct[key] for key in sorted(distinct)]


def _closed(whole: Mapping[str, list[SpooledHeader]]) -> dict[str, str]:
    closed: dict[str, str] = {}
    for lineage, headers in whole.items():
        for header in headers:
            if header.kind in (kinds.CLOSE, kinds.REPLY):
                closed.setdefault(lineage, header.core.close.status or header.core.reply.status)
    return closed


def _last_outcomes(
    whole: Mapping[str, list[SpooledHeader]], closed: Collection[str]
) -> dict[str, str]:
    return {
        lineage: header.core.outcome.status
        for lineage, headers in whole.items()
        if lineage not in closed
        for header in headers
        if header.kind == kinds.OUTCOME
    }
