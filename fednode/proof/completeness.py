"""Compares the shown nodes with the censuses: which runs are whole, and which census lied."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.proof.census import RunSummary
from fednode.proof.evidence import Evidence, Log, Section
from fednode.proof.findings import Findings
from fednode.tlog.merkle import leaf_hash, root_of

# The known nodes of one lineage in one log, with their indexes, in the log's order.
_Run = Sequence[tuple[int, Header]]


class Completeness:
    """Each run is judged by the newest witnessed census that speaks of it."""

    def __init__(self, evidence: Evidence, findings: Findings) -> None:
        self.listed: dict[str, RunSummary] = {}
        self.whole: dict[str, list[Header]] = {}
        # Why each other run that is listed, or that is newer than its census, is not whole.
        self.lacking: dict[str, str] = {}
        # Partitions whose census cannot speak for an earlier generation.
        self.across_gap: set[str] = set()
        self._evidence = evidence
        self._findings = findings
        self._newest: dict[tuple[str, str], Section] = {}
        runs = {log: _runs_of(log, findings) for log in evidence.logs.values()}
        names = {log: sorted(by_lineage) for log, by_lineage in runs.items()}
        for section in sorted(evidence.sections, key=_age):
            log = section.log
            for top, listing in section.listings.items():
                for lineage in sorted({*listing, *under(names[log], top)}):
                    self._judge(section, lineage, listing, runs[log].get(lineage, ()))
                if self._speaks(section):
                    self._newest[log.partition, top] = section
            if section.gap and section.census is not None:
                self.across_gap.add(log.partition)
        self._lacking_names = sorted(self.lacking)

    def census_of(self, partition: str, lineage: str) -> Section | None:
        """The newest witnessed anchor that lists everything at or under the lineage."""
        found = []
        while lineage:
            if section := self._newest.get((partition, lineage)):
                found.append(section)
            lineage = lineage.rpartition("/")[0]
        return max(found, key=_age, default=None)

    def shown_below(self, log: Log, lineage: str) -> int:
        """The index below which no node at or under the lineage is left out."""
        section = self.census_of(log.partition, lineage)
        if section is None or section.log is not log or under(self._lacking_names, lineage):
            return 0
        return section.heads[0].size - 1

    def _speaks(self, section: Section) -> bool:
        """An ended log's census knows nothing of what its successor has added or lost."""
        superseded = self._evidence.is_superseded(section.log)
        return section.witnessed and not section.gap and not superseded

    def _judge(
        self, section: Section, lineage: str, listing: Mapping[str, RunSummary], run: _Run
    ) -> None:
        count, root = listing.get(lineage, (0, b""))
        split = bisect_left(run, section.heads[0].size - 1, key=lambda placed: placed[0])
        before = [header for _, header in run[:split]]
        after = [header for _, header in run[split:]]
        census = f"the census of {section.log.origin} at size {section.heads[0].size:,}"
        if before and before[-1].core.seq >= count:
            message = f"{census} leaves out a node of {lineage} that is in the log before it"
            self._findings.invalid("false-census", before[-1].ref, message)
        elif after and after[0].core.seq < count:
            message = f"{census} already counts the seq of a later node of {lineage}"
            self._findings.invalid("false-census", after[0].ref, message)
        elif 0 < count == len(before) and root_of([leaf_hash(h.ref.id) for h in before]) != root:
            message = f"{census} commits to other nodes of {lineage} than the log holds"
            self._findings.invalid("false-census", before[0].ref, message)
        if not self._speaks(section):
            return
        self.whole.pop(lineage, None)
        self.lacking.pop(lineage, None)
        if count:
            self.listed[lineage] = RunSummary(count, root)
        shown = [header for header in before if header.ref in self._evidence.nodes]
        if len(shown) < count:
            gap = next((n for n, h in enumerate(shown) if h.core.seq != n), len(shown))
            self.lacking[lineage] = (
                f"{lineage} has {count:,} nodes, and the bundle holds {len(shown):,}; "
                f"the first that it lacks is seq {gap:,}"
            )
        elif any(header.core.kind != kinds.CENSUS for header in after):
            self.lacking[lineage] = f"{lineage} has nodes that are newer than its census proof"
        elif count:
            self.whole[lineage] = shown


def under(names: Sequence[str], top: str) -> list[str]:
    """Those of the sorted lineages that are at or under `top`."""
    at = bisect_left(names, top)
    # "0" is the character after "/".
    below = names[bisect_left(names, top + "/") : bisect_left(names, top + "0")]
    return [top, *below] if at < len(names) and names[at] == top else list(below)


def _age(section: Section) -> tuple[int, int]:
    return section.heads[0].generation, section.heads[0].size


def _runs_of(log: Log, findings: Findings) -> Mapping[str, _Run]:
    runs: dict[str, list[tuple[int, Header]]] = {}
    for index in sorted(log.entries):
        header = log.entries[index]
        core = header.core
        run = runs.setdefault(core.lineage, [])
        if run and core.seq <= run[-1][1].core.seq:
            message = f"in {core.lineage}, seq {core.seq:,} follows seq {run[-1][1].core.seq:,}"
            findings.invalid("repeated-seq", header.ref, message)
        run.append((index, header))
    return runs
