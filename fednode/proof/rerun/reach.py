"""How far a bundle shows one log, as far as adding up its steps is concerned."""

from __future__ import annotations

from bisect import bisect_right
from functools import cache, partial
from itertools import accumulate

from fednode.graph import kinds
from fednode.graph.times import SECOND, window_end
from fednode.graph.validate import MAX_TIME
from fednode.proof.trusted_core.completeness import Completeness
from fednode.proof.trusted_core.evidence import Log, ProvenFacts
from fednode.proof.trusted_core.verdict import time_of

LOST = "steps that it counts may be among the entries that a recovery lost"

# For clocks that differ, and for the steps that commit while an anchor goes to its witnesses.
_SLACK = 300 * SECOND


class LogReach:
    def __init__(self, log: Log, evidence: ProvenFacts, runs: Completeness) -> None:
        self.shown_below = cache(partial(runs.shown_below, log))
        self._partition = log.partition
        dated = sorted(
            (section.heads[0].size, time)
            for section in evidence.sections
            if section.log is log and section.census is not None and section.witnessed
            if (time := time_of(section)) is not None
        )
        self._sizes = [size for size, _ in dated]
        self._earliest = list(accumulate((time for _, time in dated[::-1]), min))[::-1]
        # By how many of those anchors lack a node, a time at which it was not yet in the log.
        self._latest = list(accumulate((time for _, time in dated), max, initial=0))

    def doubt(self, index: int, per: str, lineage: str, window: str, start: int) -> str:
        """Why the steps shown before an entry do not make its sum for a window, or nothing."""
        if per == kinds.PER_RUN:
            if index >= self.shown_below(lineage):
                return "its run is not shown whole"
        elif index >= self.shown_below(self._partition):
            return "its partition is not shown whole"
        if start > self._existed_by(index):
            return "its window starts after the time of its anchor"
        end = window_end(window, start)
        if end is not None and end + _SLACK <= self._latest[bisect_right(self._sizes, index)]:
            return "its window had ended by the time of an anchor that lacks the step"
        return ""

    def _existed_by(self, index: int) -> int:
        """Zero if no anchor dates it, which leaves only the window of all time."""
        place = bisect_right(self._sizes, index)
        return min(self._earliest[place], MAX_TIME) if place < len(self._sizes) else 0
