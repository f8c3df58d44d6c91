"""The labels that an auditor's own `[[label]]` tables give each node, as a gate would have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from fednode.admission.builtin.authority import is_bare_no
from fednode.admission.builtin.policy_labels import is_missing
from fednode.admission.case import Case
from fednode.admission.engines.base import Reads
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import LabelTable
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.refs import Ref

_INHERITED = frozenset({"labels", "envelope", "parents"})
_NONE: frozenset[str] = frozenset()
# A rule is tried with each choice of so many labels that a step may have.
_MOST_UNTRACED = 4


class Labelled(NamedTuple):
    # The labels that the node itself is given, and by name, why a table could not be judged.
    own: frozenset[str] = _NONE
    undecided: tuple[tuple[str, str], ...] = ()
    # Qualified, as in an envelope: those that it passes on, and those that it may.
    passed: frozenset[str] = _NONE
    doubtful: frozenset[str] = _NONE
    # Some label that reaches it is not known.
    inherits_doubt: bool = False
    # For an observed step: an earlier step of its run has these, and no edge brings them here.
    untraced: frozenset[str] = _NONE

    def guesses(self, reads: Reads) -> Iterator[tuple[str, ...]]:
        """Each choice of the untraced labels but the empty one, where they could matter."""
        self._replace(untraced=_NONE).check_known(reads)
        if reads.variables & _INHERITED:
            if len(self.untraced) > _MOST_UNTRACED or reads.variables & {"envelope", "parents"}:
                self.check_known(reads)
            for size in range(len(self.untraced)):
                yield from combinations(sorted(self.untraced), size + 1)

    def in_doubt(self) -> Unavailable:
        names = " or ".join(map(repr, sorted(self.untraced)))
        return Unavailable(
            f"an earlier step of its run may have given it the label {names}, "
            "and the trace does not show whether it read from that step"
        )

    def check_known(self, reads: Reads) -> None:
        if self.untraced and reads.variables & _INHERITED:
            raise self.in_doubt()
        if (self.inherits_doubt and reads.variables & _INHERITED) or (
            self.undecided and reads.variables & (_INHERITED | {"node"})
        ):
            raise Unavailable("it is not known which of your labels the step has")


_UNLABELLED = Labelled()


class OwnLabels:
    """Add each node after its parents."""

    def __init__(self, tables: Sequence[LabelTable]) -> None:
        self._tables = tables
        self._nodes: dict[Ref, Labelled] = {}

    def of(self, ref: Ref) -> Labelled:
        return self._nodes.get(ref, _UNLABELLED)

    def add(self, header: Header, case: Case | None, *, lacks_parent: bool) -> None:
        """`case` is given for a step or a refusal."""
        own = qualify(header.ref.partition, "")
        parents = [self.of(ref) for ref in header.parents]
        passed = _NONE.union(*(one.passed for one in parents))
        doubtful = _NONE.union(*(one.doubtful for one in parents))
        if lacks_parent:
            doubtful |= {own + table.name for table in self._tables}
        doubtful = doubtful.difference(passed, header.envelope.labels)
        has_doubt = any(label.startswith(own) for label in doubtful)
        labelled = self._nodes[header.ref] = Labelled(inherits_doubt=has_doubt)
        if case is not None:
            labelled = self._given(header.ref, case)
        passed |= {own + name for name in labelled.own}
        doubtful |= {own + name for name, _ in labelled.undecided}
        cleared = {own + name for name in header.core.clears}
        self._nodes[header.ref] = labelled._replace(
            passed=passed - cleared, doubtful=doubtful - cleared
        )

    def note_untraced(self, began: Sequence[tuple[Header, int]], partial: Collection[Ref]) -> None:
        """For observed steps, once all are added. A gate gives a step the labels of its run.

        A trace shows only some of what a step read, so a missing edge does not clear it.
        `partial` are those whose run is not shown whole, and may hide a step with any label.
        """
        first: dict[str, dict[str, tuple[int, Ref]]] = defaultdict(dict)
        for header, time in began:
            labelled, of_run = self.of(header.ref), first[header.core.lineage]
            for name in labelled.own.union(name for name, _ in labelled.undecided):
                if name not in of_run or time < of_run[name][0]:
                    of_run[name] = time, header.ref
        following = {
            one.name for one in self._tables if one.when and one.when.reads.variables & _INHERITED
        }
        for header, time in began:
            labelled, own = self.of(header.ref), qualify(header.ref.partition, "")
            has = {label.removeprefix(own) for label in (*labelled.passed, *header.envelope.labels)}
            earlier = {
                name
                for name, (since, source) in first[header.core.lineage].items()
                if (since <= time or not time) and source != header.ref
            }
            if header.ref in partial:
                earlier = {one.name for one in self._tables}
            if earlier - has:
                untraced = frozenset((earlier | following) - has)
                self._nodes[header.ref] = labelled._replace(untraced=untraced)

    def applied(self, ref: Ref, case: Case, guessed: Iterable[str] = ()) -> Case:
        """The step as it would be, had the gate given these labels to it and to its ancestors."""
        if not self._tables:
            return case
        core = copy(case.core)
        core.labels[:] = sorted({*core.labels, *self.of(ref).own, *guessed})
        parents = [self._relabelled(parent) for parent in case.parents]
        claim = case.claim
        if claim is not None:
            claim = _with_labels(claim, (), self.of(ref).passed)
        return replace(case, core=core, parents=parents, claim=claim)

    def _relabelled(self, header: Header) -> Header:
        labelled = self.of(header.ref)
        return _with_labels(header, labelled.own, labelled.passed)

    def _given(self, ref: Ref, case: Case) -> Labelled:
        """Until none is due, since one table may look for another's label."""
        with suppress(Unavailable):
            if case.core.kind == kinds.APPROVAL or is_bare_no(case):
                return self.of(ref)
        while True:
            before, labelled = self.of(ref), self.applied(ref, case)
            judge, own, undecided = Judge(labelled), set(before.own), dict(before.undecided)
            for table in (one for one in self._tables if one.name not in labelled.core.labels):
                try:
                    if _is_due(table, labelled, judge, before):
                        own.add(table.name)
                except Unavailable as lacking:
                    undecided.setdefault(table.name, str(lacking))
            if own != before.own:
                # What is sure is settled first, so that a doubt about one table spoils no other.
                self._nodes[ref] = before._replace(own=frozenset(own))
            elif len(undecided) != len(before.undecided):
                self._nodes[ref] = before._replace(undecided=tuple(undecided.items()))
            else:
                return before


def _is_due(table: LabelTable, case: Case, judge: Judge, known: Labelled) -> bool:
    if table.when is not None and (known.inherits_doubt or known.undecided):
        reads = table.when.reads
        known.check_known(reads._replace(variables=reads.variables - {"node"}))
    verdict = is_missing(case.core, table, judge)
    if verdict.cause:
        raise Unavailable(f"its `when` could not be evaluated: {verdict.detail}")
    return verdict.holds and not is_bare_no(case)


def _with_labels(header: Header, own: Iterable[str], passed: frozenset[str]) -> Header:
    core, envelope = copy(header.core), copy(header.envelope)
    core.labels[:] = sorted({*core.labels, *own})
    envelope.labels[:] = sorted(passed.union(envelope.labels))
    return Header(header.raw, core, envelope, header.ref)
