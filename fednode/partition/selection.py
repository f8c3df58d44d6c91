"""Which nodes a disclosure shows, and which of their fields it opens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fednode.admission.case import PREDICATE_FIELD
from fednode.errors import InvalidInput, LimitExceeded, NotFound
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import check_lineage, is_under
from fednode.graph.refs import Ref, is_meant_as_ref
from fednode.partition.walks import ancestry, held
from fednode.store.nodes import Entry, Filter, chunks
from fednode.store.tables import Tables

MAX_TARGETS = 100_000

Target = Ref | str


@dataclass(frozen=True)
class Terms:
    """What may leave: the nodes under a lineage, with these of their fields."""

    lineage: str
    reveal_all: bool = False
    reveal: frozenset[str] = frozenset()
    withhold: frozenset[str] = frozenset()

    def covers(self, header: Header) -> bool:
        return is_under(header.core.lineage, self.lineage)

    def reveals(self, name: str) -> bool:
        """A step's own predicate is opened like a policy, unless it is withheld by name."""
        asked = self.reveal_all or name in self.reveal or name == PREDICATE_FIELD
        return asked and name not in self.withhold


@dataclass
class Selection:
    # Positions, negative for stored foreign parents.
    shown: set[int] = field(default_factory=set)
    # Nodes that a shown decision rests on. Only the header of one outside the terms leaves.
    cited: set[int] = field(default_factory=set)
    # Each of these gets a proof that all its runs are there.
    lineages: list[str] = field(default_factory=list)

    @property
    def size_needed(self) -> int:
        return max(self.shown, default=-1) + 1


def parse_targets(targets: Sequence[str]) -> list[Target]:
    if not targets:
        raise InvalidInput("no ref or lineage was named")
    if len(targets) > MAX_TARGETS:
        raise LimitExceeded(f"one request names at most {MAX_TARGETS:,} refs and lineages")
    return [
        Ref.parse(target) if is_meant_as_ref(target) else check_lineage(target.removesuffix("/"))
        for target in dict.fromkeys(targets)
    ]


def select(
    tables: Tables, targets: Sequence[Target], terms: Terms, size: int, *, strict: bool
) -> Selection:
    """Unless `strict`, what is absent and what is outside the terms are both passed over."""
    selection = Selection()
    starts = []
    for target in targets:
        if isinstance(target, Ref):
            entry = tables.find(target)
            if found := bool(entry and 0 <= entry.position < size and terms.covers(entry.header)):
                starts.append(held(tables, target))
        else:
            allowed = is_under(target, terms.lineage)
            positions = tables.nodes.matching(Filter(size, lineage=target)) if allowed else ()
            if found := bool(positions):
                selection.shown.update(positions)
                selection.lineages.append(target)
        if strict and not found:
            raise NotFound(f"{tables.partition} has no node to disclose for {target}")
    selection.shown |= ancestry(tables, starts, terms.covers)
    _add_what_they_bring(tables, selection, size)
    return selection


def _add_what_they_bring(tables: Tables, selection: Selection, size: int) -> None:
    local = sorted(position for position in selection.shown if position >= 0)
    foreign: set[Ref] = set()
    cited: set[Ref] = set()
    for chunk in chunks(local):
        entries: list[Entry] = tables.nodes.entries(chunk)
        steps = [entry.position for entry in entries if entry.header.core.kind in kinds.STEPS]
        selection.shown.update(one.position for one in tables.nodes.outcomes(steps, size).values())
        for _, header in entries:
            if len(header.envelope.partitions) > 1:
                foreign.update(ref for ref in header.parents if ref.partition != tables.partition)
            decision = header.judged.decision
            if decision.policy:
                cited.add(header.local(decision.policy))
            cited.update(header.local(cite.id) for cite in decision.cites)
            if header.under is not None:
                cited.add(header.under)
    selection.shown.update(held(tables, ref).position for ref in foreign)
    selection.cited = {held(tables, ref).position for ref in cited} - selection.shown
