"""Where withheld values are read from, and what is still known of those that were erased."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from fednode.admission.state import POLICY
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import is_reserved
from fednode.graph.refs import Ref
from fednode.graph.tallies import tallies_of
from fednode.graph.validate import MAX_COUNT
from fednode.partition.auth.caller import AGENT, Caller
from fednode.partition.disclosure.scope import IN_STEP, Terms
from fednode.partition.erasure import known_copies
from fednode.partition.erasure.places import ValuePlace, as_now, entries_at, run_of
from fednode.partition.query import ancestry, held
from fednode.proof.redaction.withholding import TOTAL, Withholding, as_withheld
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables
from fednode.v1 import node_pb2 as pb


def withholding_from(tables: Tables, terms: Terms, positions: Iterable[int]) -> Withholding:
    """With no name to withhold, it reads nothing."""
    erased = _Erased(tables, terms)
    withholding = Withholding(terms.withhold, erased.sources(positions))
    withholding.unsought = erased.unsought
    return withholding


def under_grant(tables: Tables, terms: Terms, *, future_fields: bool) -> Withholding:
    """For a new grant: what it would keep closed today, and what it could not."""
    positions = set(covered(tables, terms))
    if policy := tables.nodes.marked(POLICY):
        positions.add(policy.position)
    withholding = withholding_from(tables, terms, positions)
    if any(map(IN_STEP.fullmatch, terms.withhold)):
        withholding.check_names("step:NAME:FIELD only reveals, so withhold the field's own name.")
    elif not future_fields:
        withholding.check_names("For a field that is yet to come, add --yes.")
    remains = known_copies.Remains(tables, terms.withhold)
    withholding.remains = remains.found
    if not terms.withhold:
        remains.look_up(entry.header for entry in entries_at(tables, positions))
        positions = {
            position
            for position, header in entries_at(tables, positions if remains.found else ())
            if header.core.body in remains.found or header.ref.id in remains.found
        }
    for (_, header), body in bodies_with_messages(tables, positions):
        is_rules = header.core.kind in (kinds.POLICY, kinds.BINDING)
        remains.look_up([header])
        withholding.applied(header, body if is_rules else terms.revealed(header, body))
        withholding.note_header(header, body)
    return withholding


def covered(tables: Tables, terms: Terms) -> Iterable[int]:
    """The nodes of every run that a grant can show a node of."""
    if not terms.ref:
        return tables.nodes.matching(Filter(MAX_COUNT, lineage=terms.lineage))
    reached = ancestry(tables, [held(tables, Ref.parse(terms.ref))], terms.holds)
    own = entries_at(tables, (position for position in reached if position >= 0))
    return in_runs(tables, {entry.header.core.lineage for entry in own})


def in_runs(tables: Tables, runs: Iterable[str]) -> Iterator[int]:
    for run in runs:
        yield from tables.nodes.matching(Filter(MAX_COUNT, lineage=run, one_run=True))


def bodies_with_messages(
    tables: Tables, given: Iterable[int]
) -> Iterator[tuple[NodeEntry, pb.Body]]:
    """Of the own nodes among these, and of the messages that they took from other partitions."""
    positions = sorted({position for position in given if position >= 0})
    taken: set[Ref] = set()
    done = 0
    while done < len(positions):
        page = tables.nodes.page(positions, done, lambda _header, _name: True)
        done += len(page)
        yield from page
        for (_, header), _ in page:
            if len(header.envelope.partitions) > 1:
                taken.update(ref for ref in header.parents if ref.partition != tables.partition)
    for entry in filter(None, map(tables.find, taken)):
        if (message := tables.body(entry)) is not None:
            yield entry, message


def _spellings(tally: pb.Tally) -> tuple[str, str]:
    return tally.total.name, TOTAL + tally.total.name


class _Erased:
    def __init__(self, tables: Tables, terms: Terms) -> None:
        self._tables, self._terms = tables, terms
        # The names of which an erased value was not sought in all of the sources.
        self.unsought: set[str] = set()

    def sources(self, positions: Iterable[int]) -> Iterator[tuple[Header, pb.Body]]:
        """The nodes, and then each erased value of which a whole copy remains."""
        tables, terms = self._tables, self._terms
        closed: dict[str, list[ValuePlace]] = defaultdict(list)
        newest, last_closed = 0, None
        for (position, header), body in bodies_with_messages(tables, positions):
            yield header, body
            names = {name for one in tallies_of(header.core) for name in _spellings(one)}
            if position >= 0 and names & terms.withhold:
                yield header, as_withheld(tables.sums.of(position), terms.withhold)
            if header.core.kind == kinds.ERASURE or is_reserved(header.core.lineage):
                continue
            newest = max(newest, position)
            for one in body.fields:
                if one.commitment and one.name in terms.withhold:
                    closed[run_of(tables, header)].append(ValuePlace(position, one.name))
                    last_closed = header
        if last_closed is not None:
            whole = [one for run in closed for one in self._recall(run, closed[run], newest)]
            giver = Caller(AGENT, lineage=terms.reach or terms.lineage)
            yield last_closed, pb.Body(fields=known_copies.values_in(tables, whole, giver))

    def _recall(self, run: str, closed: list[ValuePlace], newest: int) -> Iterator[tuple[str, str]]:
        wanted, unsought = set(closed), set(closed)
        for note in known_copies.of_run(self._tables, run):
            for noted, size in note.erased:
                for place in wanted.intersection(as_now(self._tables, [noted])):
                    yield place.field, note.whole.get(place.field, "")
                    if size > newest:
                        unsought.discard(place)
        self.unsought.update(place.field for place in unsought)
