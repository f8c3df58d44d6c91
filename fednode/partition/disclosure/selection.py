"""Which nodes a disclosure shows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fednode.errors import NotFound
from fednode.graph import kinds
from fednode.graph.names import delegated_lineage, is_under
from fednode.graph.refs import Ref
from fednode.partition.commit.indexing import ERASED
from fednode.partition.disclosure.governance_history import Opened, open_histories
from fednode.partition.disclosure.scope import Terms
from fednode.partition.query import ancestry, held
from fednode.proof.bundle_request import (
    GOVERNANCE,
    HISTORY,
    RUNS,
    Ask,
    Target,
)
from fednode.store.tables.nodes import Filter, NodeEntry, chunks
from fednode.store.transaction import Tables


@dataclass
class Selection:
    show: str
    # Whether the terms cover a node, and whether it also meets the filters that were asked for.
    is_granted: Callable[[NodeEntry], bool]
    is_wanted: Callable[[NodeEntry], bool]
    follows_ancestors: bool = False
    # Positions, negative for stored foreign parents.
    shown: set[int] = field(default_factory=set)
    # Each of these gets a proof of all the runs that it has.
    lineages: list[str] = field(default_factory=list)
    histories: Opened = field(default_factory=Opened)
    # The last entry that such a proof must count.
    last_listed: int = -1

    def __bool__(self) -> bool:
        return bool(self.shown or self.lineages or self.histories)

    @property
    def size_needed(self) -> int:
        return max(self.last_listed, *self.shown, 0) + 1


def select(tables: Tables, ask: Ask, terms: Terms, size: int, *, strict: bool) -> Selection:
    """Unless `strict`, what is absent and what is outside the terms are both passed over."""
    selector = _Selector(tables, ask, terms, size)
    for target in ask.targets:
        if not selector.add(target) and strict:
            meeting = " that meets the filters" if ask.only else ""
            raise NotFound(f"{tables.partition} has no node to disclose for {target}{meeting}")
    selection = selector.finished()
    if strict and not selection:
        raise NotFound(f"{tables.partition} has no node to disclose that meets the filters")
    return selection


class _Selector:
    def __init__(self, tables: Tables, ask: Ask, terms: Terms, size: int) -> None:
        self._tables = tables
        self._ask = ask
        self._terms = terms
        self._size = size
        self._selection = Selection(ask.show, self._granted, self._wanted)
        self._starts: list[NodeEntry] = []
        self._cited: set[bytes] = set()
        self._is_filtered = bool(ask.only or terms.only)
        self._reach: set[int] | None = None
        if terms.ref:
            self._reach = ancestry(tables, [held(tables, Ref.parse(terms.ref))], terms.holds)
            outcomes = tables.nodes.outcomes(sorted(self._reach), size)
            self._reach.update(outcome.position for outcome in outcomes.values())

    def add(self, target: Target) -> bool:
        if isinstance(target, str):
            return self._add_lineage(target)
        entry = self._tables.find(target)
        if entry is None or not 0 <= entry.position < self._size or not self._granted(entry):
            return False
        self._starts.append(entry)
        return True

    def finished(self) -> Selection:
        tables, selection = self._tables, self._selection
        if self._ask.show in (GOVERNANCE, HISTORY):
            opened = open_histories(tables, self._starts, self._terms.holds, self._granted)
            selection.histories = opened
            selection.shown |= opened.events
            if self._ask.show == GOVERNANCE:
                selection.shown.update(start.position for start in self._starts)
        else:
            selection.shown |= self._kept(ancestry(tables, self._starts, self._terms.holds))
            selection.follows_ancestors = bool(self._starts)
            self._add_what_they_bring()
        self._add_erasures()
        selection.lineages = list(dict.fromkeys(selection.lineages))
        return selection

    def _granted(self, entry: NodeEntry) -> bool:
        terms = self._terms
        reached = self._reach is None or entry.position in self._reach
        return reached and terms.holds(entry.header) and terms.only.passes(entry.header)

    def _wanted(self, entry: NodeEntry) -> bool:
        return self._granted(entry) and self._ask.only.passes(entry.header)

    def _add_lineage(self, lineage: str) -> bool:
        selection, terms = self._selection, self._terms
        listable = terms.may_list(lineage) and not self._ask.only
        if is_under(terms.lineage, lineage):
            lineage, listable = terms.lineage, terms.may_list(terms.lineage) and not self._ask.only
        elif not is_under(lineage, terms.lineage):
            return False
        if self._ask.show == RUNS:
            if listable:
                selection.lineages.append(lineage)
                last = self._tables.runs.last_under(lineage, self._size)
                selection.last_listed = max(selection.last_listed, last, 0)
            return listable
        kept = self._kept(self._tables.nodes.matching(Filter(self._size, lineage=lineage)))
        selection.shown |= kept
        if kept and listable:
            selection.lineages.append(lineage)
            self._follow_delegations(lineage)
        return bool(kept)

    def _follow_delegations(self, start: str) -> None:
        """Into the runs of this partition's own delegates, so that the whole has no hole."""
        nodes, selection, pending = self._tables.nodes, self._selection, [start]
        while pending:
            found = nodes.matching(Filter(self._size, lineage=pending.pop(), kind=kinds.DELEGATION))
            for _, header in self._entries(found):
                work = delegated_lineage(header.core.delegation.to, header.ref.id)
                own = header.core.delegation.to == self._tables.partition
                if own and self._terms.may_list(work) and not is_under(work, start):
                    selection.shown.update(nodes.matching(Filter(self._size, lineage=work)))
                    selection.lineages.append(work)
                    pending.append(work)

    def _kept(self, positions: Iterable[int]) -> set[int]:
        if not self._is_filtered and self._reach is None:
            return set(positions)
        entries = self._entries(sorted(position for position in positions if position >= 0))
        return {entry.position for entry in entries if self._wanted(entry)}

    def _entries(self, positions: Sequence[int]) -> Iterator[NodeEntry]:
        return (entry for chunk in chunks(positions) for entry in self._tables.nodes.entries(chunk))

    def _add_what_they_bring(self) -> None:
        tables, selection = self._tables, self._selection
        foreign: set[Ref] = set()
        steps = []
        for position, header in self._entries(sorted(p for p in selection.shown if p >= 0)):
            if header.core.kind in kinds.STEPS:
                steps.append(position)
            if len(header.envelope.partitions) > 1 and not self._is_filtered:
                foreign.update(ref for ref in header.parents if ref.partition != tables.partition)
            self._cited.update(cite.id for cite in header.judged.decision.cites[:])
        for chunk in chunks(steps):
            outcomes = tables.nodes.outcomes(chunk, self._size).values()
            selection.shown.update(one.position for one in outcomes if self._wanted(one))
        selection.shown.update(held(tables, ref).position for ref in foreign)

    def _add_erasures(self) -> None:
        """They are what proves that a field is erased, and not merely withheld."""
        selection, nodes = self._selection, self._tables.nodes
        if nodes.marked(ERASED) is None:
            return
        cited = {
            one.position
            for one in filter(None, map(nodes.by_id, self._cited))
            # A binding leaves whatever the filters are.
            if self._wanted(one) or (one.header.core.kind == kinds.BINDING and self._granted(one))
        }
        found = nodes.children(sorted(selection.shown | cited), self._size, kinds.ERASURE)
        # Each counts as the kind of its subject, and lies within reach if that does.
        selection.shown.update(
            position
            for position, header in self._entries(found)
            if self._terms.holds(header) and self._terms.only.passes(header, any_kind=True)
        )
