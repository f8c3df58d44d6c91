"""Compares the shown nodes with the censuses: which runs are whole, and which census lied."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fednode.graph import kinds
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.graph.validate import MAX_COUNT
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.proof.trusted_core.continuity import generation_name
from fednode.proof.trusted_core.evidence import Log, ProvenFacts, Section
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.trusted_core.spool import SpooledHeader
from fednode.tlog.merkle import leaf_hash, root_of

# The known nodes of one lineage in one log, in the log's order.
_Run = Sequence[SpooledHeader]


class Completeness:
    """Each run is judged by the newest witnessed census that speaks of it."""

    def __init__(self, evidence: ProvenFacts, findings: Findings) -> None:
        self.listed: dict[str, RunSummary] = {}
        self.whole: dict[str, list[SpooledHeader]] = {}
        # Why each other run that is listed, or that is newer than its census, is not whole.
        self.lacking: dict[str, str] = {}
        # For each log that lost entries of an earlier one, the index at which it carried on.
        self.resumed_at = _resumptions(evidence)
        self._evidence = evidence
        self._findings = findings
        self._newest: dict[tuple[str, str], Section] = {}
        # For each census proof, its section, and the runs that lack a node which it counts.
        self._counted: dict[tuple[Log, str], list[tuple[Section, list[str]]]] = defaultdict(list)
        runs = {log: _runs_of(log, findings) for log in evidence.logs.values()}
        names = {log: sorted(by_lineage) for log, by_lineage in runs.items()}
        for section in sorted(evidence.sections, key=_age):
            log = section.log
            for top, listing in section.listings.items():
                check_time()
                short = [
                    lineage
                    for lineage in sorted({*listing, *under(names[log], top)})
                    if not self._judge(section, lineage, listing, runs[log].get(lineage, ()))
                ]
                if top == log.partition:
                    _check_total(section, listing, findings)
                self._counted[log, top].append((section, short))
                if self._speaks(section):
                    self._newest[log.partition, top] = section
        self._runs = runs

    def began_before_gap(self, log: Log, lineage: str) -> bool:
        """As far as the shown nodes of that run tell."""
        if log not in self.resumed_at:
            return False
        return log.index_of[self._runs[log][lineage][0].ref.id] < self.resumed_at[log]

    def census_of(self, partition: str, lineage: str) -> Section | None:
        """The newest witnessed anchor that lists everything at or under the lineage."""
        found = (self._newest.get((partition, top)) for top in at_and_above(lineage))
        return max(filter(None, found), key=_age, default=None)

    def shown_below(self, log: Log, lineage: str, witnessed: bool = True) -> int:
        """The index below which no node of this log, at or under the lineage, is left out."""
        proofs = (one for top in at_and_above(lineage) for one in self._counted.get((log, top), ()))
        whole = (section for section, short in proofs if not under(short, lineage))
        return max((s.heads[0].size - 1 for s in whole if s.witnessed or not witnessed), default=0)

    def _speaks(self, section: Section) -> bool:
        """An ended log's census knows nothing of what its successor has added or lost."""
        return section.witnessed and not self._evidence.is_superseded(section.log)

    def _judge(
        self, section: Section, lineage: str, listing: Mapping[str, RunSummary], run: _Run
    ) -> bool:
        """Returns whether every node that the census counts is shown."""
        count, root = listing.get(lineage, (0, b""))
        index_of = section.log.index_of
        split = bisect_left(run, section.heads[0].size - 1, key=lambda one: index_of[one.ref.id])
        before, after = run[:split], run[split:]
        census = f"the census of {section.log.origin} at size {section.heads[0].size:,}"
        if before and before[-1].seq >= count:
            message = f"{census} leaves out a node of {lineage} that is in the log before it"
            self._findings.invalid("false-census", before[-1].ref, message)
        elif after and after[0].seq < count:
            message = f"{census} already counts the seq of a later node of {lineage}"
            self._findings.invalid("false-census", after[0].ref, message)
        elif 0 < count == len(before) and root_of([leaf_hash(h.ref.id) for h in before]) != root:
            message = f"{census} commits to other nodes of {lineage} than the log has"
            self._findings.invalid("false-census", before[0].ref, message)
        shown = [header for header in before if header.ref in self._evidence.nodes]
        if not self._speaks(section):
            return len(shown) >= count
        self.whole.pop(lineage, None)
        self.lacking.pop(lineage, None)
        if count:
            self.listed[lineage] = RunSummary(count, root)
        if len(shown) < count:
            gap = next((n for n, h in enumerate(shown) if h.seq != n), len(shown))
            self.lacking[lineage] = (
                f"{lineage} has {count:,} nodes, and the bundle has {len(shown):,}; "
                f"the first that it lacks is seq {gap:,}"
            )
        elif any(header.kind != kinds.CENSUS for header in after):
            self.lacking[lineage] = f"{lineage} has nodes that are newer than its census proof"
        elif count:
            self.whole[lineage] = shown
        return len(shown) >= count


class NodeSet:
    """Some whole runs and some other nodes. A `set` of them would cost memory for each node."""

    def __init__(self, evidence: ProvenFacts, runs: Completeness) -> None:
        self.lineages: set[str] = set()
        self.refs: set[Ref] = set()
        self._nodes, self._whole = evidence.nodes, runs.whole

    def __contains__(self, ref: Any) -> bool:
        node = self._nodes.get(ref)
        if node is not None and node.header.lineage in self.lineages:
            run, seq = self._whole[node.header.lineage], node.header.seq
            if seq < len(run) and run[seq].ref == ref:
                return True
        return ref in self.refs


def _check_total(section: Section, listing: Mapping[str, RunSummary], findings: Findings) -> None:
    """Each entry before a census is in one run, so a list of all the runs can hide none."""
    counted, size = sum(run.count for run in listing.values()), section.heads[0].size - 1
    if counted != size and section.census is not None:
        message = f"the census of {section.log.origin} counts {counted:,} of its {size:,} entries"
        findings.invalid("false-census", section.census.ref, message)


def at_and_above(lineage: str) -> Iterator[str]:
    while lineage:
        yield lineage
        lineage = lineage.rpartition("/")[0]


def under(names: Sequence[str], top: str) -> list[str]:
    """Those of the sorted lineages that are at or under `top`."""
    at = bisect_left(names, top)
    # "0" is the character after "/".
    below = names[bisect_left(names, top + "/") : bisect_left(names, top + "0")]
    return [top, *below] if at < len(names) and names[at] == top else list(below)


def _resumptions(evidence: ProvenFacts) -> dict[Log, int]:
    """A log that does not show where it carried on is taken to have done so after all it shows."""
    lost: dict[Log, int] = {}
    for section in evidence.sections:
        if section.census is not None:
            lost[section.log] = min(section.gap, lost.get(section.log, section.gap))
    resumed = {}
    for log, generation in lost.items():
        later = {generation_name(number) for number in range(generation + 1, log.generation + 1)}
        starts = (
            index
            for index, header in log.entries.items()
            if header.kind == kinds.RECOVERY and header.core.name in later
        )
        if generation:
            resumed[log] = min(starts, default=MAX_COUNT)
    return resumed


def _age(section: Section) -> tuple[int, int]:
    return section.heads[0].generation, section.heads[0].size


def _runs_of(log: Log, findings: Findings) -> Mapping[str, _Run]:
    runs: dict[str, list[SpooledHeader]] = {}
    for index in sorted(log.entries):
        header = log.entries[index]
        run = runs.setdefault(header.lineage, [])
        if run and header.seq <= run[-1].seq:
            message = f"in {header.lineage}, seq {header.seq:,} follows seq {run[-1].seq:,}"
            findings.invalid("repeated-seq", header.ref, message)
        run.append(header)
    return runs
