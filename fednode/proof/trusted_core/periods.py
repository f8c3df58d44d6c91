"""The runs of a period: those that differ between two censuses of one log.

Invariant: where a log has witnesses, only their cosignatures date a census. Its owner could append
a census with any time at all, and so move a period's start to after its end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from fednode.graph.limits.meter import check_time
from fednode.graph.names import is_reserved, is_under
from fednode.graph.times import SECOND, format_time, to_datetime
from fednode.graph.validate import MAX_TIME
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.proof.trusted_core.evidence import ProvenFacts, Section
from fednode.proof.trusted_core.findings import Findings
from fednode.trust.heads import VerifiedHead


@dataclass(frozen=True)
class Bounds:
    """From `after` up to but not including `before`."""

    after: int | None = None
    before: int | None = None

    def __bool__(self) -> bool:
        return self != Bounds()


@dataclass(frozen=True)
class Period:
    """Every run under a lineage that gained a node between two censuses, and how many."""

    lineage: str
    partition: str
    # None for the start of the log.
    start: datetime | None
    end: datetime
    # Otherwise the times are by the owner's own clock.
    witnessed: bool
    runs: dict[str, int]


class Dates(NamedTuple):
    """A census existed by the first of these times, and was still the newest at the second."""

    existed: int
    newest: int

    def opens(self, bounds: Bounds) -> bool:
        return bounds.after is not None and self.existed <= bounds.after

    def closes(self, bounds: Bounds) -> bool:
        # A cosignature's time is in whole seconds.
        return self.newest // SECOND >= (bounds.before or bounds.after or 0) // SECOND


def dates_of(head: VerifiedHead, census_time: int, *, has_witnesses: bool) -> Dates | None:
    if not has_witnesses:
        return Dates(census_time, census_time)
    if head.as_of is None or head.existed is None:
        return None
    # With a date at all, one cosignature is from an honest witness that still serves. It gives
    # a past time only if it had seen this tree by then, or a head that is proven to extend it.
    return Dates(min(head.existed * SECOND, MAX_TIME), min(head.as_of * SECOND, MAX_TIME))


@dataclass(frozen=True)
class _Span:
    # None for the start of the log.
    opening: Section | None
    closing: Section

    @property
    def has_witnesses(self) -> bool:
        sections = filter(None, (self.opening, self.closing))
        return any(head.quorum for section in sections for head in section.heads)

    def dates(self, section: Section | None) -> Dates | None:
        if section is None or section.census is None:
            return None
        made = section.census.core.time
        return dates_of(section.heads[0], made, has_witnesses=self.has_witnesses)

    def opens(self, bounds: Bounds) -> bool:
        dates = self.dates(self.opening)
        return self.opening is None or (dates is not None and dates.opens(bounds))

    def closes(self, bounds: Bounds) -> bool:
        return (dates := self.dates(self.closing)) is not None and dates.closes(bounds)

    def period(self, lineage: str) -> Period | None:
        start, end = self.dates(self.opening), self.dates(self.closing)
        if end is None or (start is None and self.opening is not None):
            return None
        was = {} if self.opening is None else _listed(self.opening, lineage)
        active = {
            name: run.count - (was[name].count if name in was else 0)
            for name, run in sorted(_listed(self.closing, lineage).items())
            if run != was.get(name) and (is_reserved(lineage) or not is_reserved(name))
        }
        since = None if start is None else to_datetime(start.existed)
        partition = self.closing.log.partition
        return Period(
            lineage, partition, since, to_datetime(end.newest), self.has_witnesses, active
        )


def openings(evidence: ProvenFacts) -> set[Section | None]:
    """The sections that say only where a period starts. A later one lists all that they do."""
    return {span.opening for span in _paired(evidence)}


def periods_of(
    evidence: ProvenFacts, bounds: Bounds, asked: Sequence[tuple[str, Section]], findings: Findings
) -> list[Period]:
    """`asked` has the newest census of each required list. With none, what the bundle offers."""
    paired = list(_paired(evidence))
    for span in paired:
        _check_growth(span, findings)
    if bounds:
        found = [_required(lineage, newest, paired, bounds, findings) for lineage, newest in asked]
    elif asked:
        # The whole list was required, and a period would stand in its place.
        found = []
    else:
        found = [
            span.period(lineage)
            for span in paired
            if span.opening and not evidence.is_superseded(span.closing.log)
            for lineage in span.opening.listings
        ]
    return [period for period in found if period is not None]


def _paired(evidence: ProvenFacts) -> Iterator[_Span]:
    listing = [one for one in evidence.sections if one.listings and one.witnessed]
    # An owner gives a later head only with an anchor that is not its newest.
    for opening in (one for one in listing if len(one.heads) > 1 and not one.shown):
        first = opening.heads[0]
        for closing in listing:
            check_time()
            if (
                closing.log is opening.log
                and (first.size < closing.heads[0].size or len(closing.heads) == 1)
                and closing.root_at(first.size) == first.root
                and all(_covers(closing, lineage) for lineage in opening.listings)
            ):
                yield _Span(opening, closing)


def _required(
    lineage: str, newest: Section, paired: Sequence[_Span], bounds: Bounds, findings: Findings
) -> Period | None:
    owner = newest.log.partition
    spans = [
        span
        for span in paired
        if span.closing.log is newest.log and span.opening and _covers(span.opening, lineage)
    ]
    if all(span.closing is not newest for span in spans):
        spans.append(_Span(None, newest))
    opened = [span for span in spans if span.opens(bounds)]
    if fitting := [span for span in opened if span.closes(bounds)]:
        return fitting[0].period(lineage)
    if opened:
        end = format_time(bounds.before or bounds.after or 0)
        dates = opened[-1].dates(opened[-1].closing)
        reach = "has no date" if dates is None else f"ends at {format_time(dates.newest)}"
        detail = f"the list of runs under {lineage} {reach}, and you required it up to {end}"
        findings.insufficient("too-old", None, detail, owner)
    else:
        start = "its start" if bounds.after is None else format_time(bounds.after)
        findings.insufficient("no-census", None, f"{lineage} from {start} on", owner)
    return None


def _check_growth(span: _Span, findings: Findings) -> None:
    """Within one log, a run only grows."""
    for lineage, earlier in span.opening.listings.items() if span.opening else ():
        later = _listed(span.closing, lineage)
        for name, was in earlier.items():
            now = later.get(name)
            if now is None or (now != was and now.count <= was.count):
                detail = f"a later census drops or alters nodes of {name} that an earlier one has"
                findings.invalid("false-census", None, detail, span.closing.log.partition)


def _covers(section: Section, lineage: str) -> bool:
    return any(is_under(lineage, top) for top in section.listings)


def _listed(section: Section, lineage: str) -> dict[str, RunSummary]:
    check_time()
    listings = section.listings.values()
    return {name: run for one in listings for name, run in one.items() if is_under(name, lineage)}
