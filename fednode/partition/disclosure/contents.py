"""All that leaves for a selection: its nodes, what their decisions owe, and which of the fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.policy_fields import SOURCE, PolicyFields
from fednode.graph import kinds
from fednode.graph.body import only
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_under, own_lineage
from fednode.graph.refs import Ref
from fednode.graph.tallies import holder_of, tallies_of
from fednode.partition.auth.caller import AGENT, Caller
from fednode.partition.disclosure.named_sums import may_give, policies_with_totals, with_sums
from fednode.partition.disclosure.scope import Terms
from fednode.partition.disclosure.selection import Selection
from fednode.partition.disclosure.withheld_values import (
    bodies_with_messages,
    covered,
    in_runs,
    withholding_from,
)
from fednode.partition.erasure.known_copies import Remains
from fednode.partition.erasure.places import entries_at
from fednode.partition.query import held, may_read
from fednode.proof.bundle_request import NODES
from fednode.proof.redaction.narrowing import runs_named_by
from fednode.proof.redaction.owed import Owed
from fednode.proof.redaction.sums import SumGuard
from fednode.proof.trusted_core.completeness import at_and_above
from fednode.store.gaps import GAP
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables
from fednode.v1 import node_pb2 as pb

_MOST_REMEMBERED = 8192


class Shipment:
    """It reads `tables` only while it is being made. `size` is that of the anchor."""

    def __init__(
        self, tables: Tables, selection: Selection, terms: Terms, size: int, *, is_grant: bool
    ) -> None:
        self.selection = selection
        self.lineages = list(selection.lineages)
        # What a verifier will miss, a sentence each. It is whole once every body has left.
        self.lacking: dict[str, None] = {}
        self._tables = tables
        if not is_grant:
            terms = with_sums(tables, terms, lambda: selection.shown)
        self._terms = terms
        self._is_grant = is_grant
        self._found: dict[Ref, NodeEntry | None] = {}
        self._recovery = tables.nodes.marked(GAP)
        self._runs: set[str] = set()
        self._owed = owed = Owed(self)
        self._is_listed = cache(lambda run: not {*self.lineages}.isdisjoint(at_and_above(run)))
        for entry in self._entries(selection.shown):
            self._bring(entry)
        self._means_policy = SOURCE in terms.reveal and not (is_grant or self._has(SOURCE))
        self.withholding = withholding_from(tables, terms, self._sources())
        # After the values were read, so that an erasure meanwhile is met in one or the other.
        self._remains = Remains(tables, terms.withhold)
        self.withholding.remains = self._remains.found
        owed.bring_approvals()
        owed.open_rules(entry.header for entry in self._entries(selection.shown))
        self._guard = self._sum_guard() if terms.sums else None
        self.withholding.copies.clear()
        brought = {self._held(ref).position: header for ref, header in owed.brought.items()}
        self._opens = {position: owed.opens(header) for position, header in brought.items()}
        self.positions = selection.shown | brought.keys() | self._for_currency(size)
        self._remains.look_up(entry.header for entry in self._entries(self.positions))
        self._unaddressed = {
            entry.position
            for entry in self._entries(one for one in self.positions if one < 0)
            if not may_read(tables, entry.header, Caller(AGENT, lineage=terms.lineage))
        }
        # A header names its run.
        self.other_runs = runs_named_by(one for position, one in brought.items() if position >= 0)
        for ref in sorted(owed.out_of_reach):
            self.lack(f"A decision rests on {ref}, which lies outside what you may show.")

    def lack(self, sentence: str) -> None:
        self.lacking[sentence] = None

    @property
    def opens_sums(self) -> bool:
        return self._guard is not None

    def may_need(self, header: Header, name: str) -> bool:
        """Whether a value is worth fetching from storage."""
        return header.core.kind in (kinds.POLICY, kinds.BINDING) or self._terms.reveals(
            header, name
        )

    def body(self, entry: NodeEntry, stored: pb.Body | None) -> pb.Body | None:
        """As it leaves."""
        body = self._body(entry, stored)
        self.withholding.note_header(entry.header, body)
        return body

    def sums(self, tables: Tables, entry: NodeEntry) -> list[pb.Field]:
        """Those that leave. `tables` are read now, so that what an erasure has sealed stays."""
        position, header = entry
        if self._guard is None or position not in self.selection.shown:
            return []
        terms, core = self._terms, header.core
        names = [
            total.name
            for total in (tally.total for tally in tallies_of(core))
            if total.name in terms.sums
            and may_give(terms, tables.partition, total.per, holder_of(total.per, core))
        ]
        stored = tables.sums.of(position) if names else {}
        return self._guard.leaving(header, {name: stored[name] for name in stored.keys() & names})

    def _sum_guard(self) -> SumGuard:
        tables = self._tables
        policies = ((one.header, tables.body(one)) for one in policies_with_totals(tables))
        own = (position for position in set(self._sources()) if position >= 0)
        counted = [entry for entry in entries_at(tables, own) if tallies_of(entry.header.core)]
        self._remains.look_up(entry.header for entry in counted)
        closing = (
            entry.position
            for entry in counted
            if self._terms.withhold or entry.header.core.body in self._remains.found
        )
        bodies = ((entry.header, body) for entry, body in bodies_with_messages(tables, closing))
        return SumGuard(self.withholding, policies, bodies)

    def _body(self, entry: NodeEntry, stored: pb.Body | None) -> pb.Body | None:
        position, header = entry
        is_shown = position in self.selection.shown
        if stored is None or position in self._unaddressed:
            return None
        if header.core.kind == kinds.POLICY:
            return self._policy_body(header, stored, is_shown)
        opens = None if is_shown else self._opens.get(position)
        if opens is None and not is_shown:
            return None
        body = self._chosen(header, stored if opens is None else only(stored, header.ref, opens))
        is_binding = header.core.kind == kinds.BINDING
        if (is_binding or header.judged.predicate) and any(
            now.commitment and not was.commitment and (is_binding or now.name == PREDICATE_FIELD)
            for was, now in zip(stored.fields, body.fields, strict=True)
        ):
            self.lack("A run's plan or topology, or a step's own predicate, is withheld.")
        return body

    def header(self, ref: Ref) -> Header | None:
        entry = self._find(ref)
        return None if entry is None else entry.header

    def is_shown(self, ref: Ref) -> bool:
        entry = self._find(ref)
        return entry is not None and entry.position in self.selection.shown

    def may_bring(self, header: Header) -> bool:
        terms = self._terms
        if header.core.kind == kinds.REVOCATION:
            return True
        if header.ref.partition != self._tables.partition:
            return bool(terms.reach) or not terms.only
        if terms.reach:
            return is_under(header.core.lineage, terms.reach)
        return self.selection.is_granted(self._held(header.ref))

    def may_open(self, header: Header) -> bool:
        entry = self._held(header.ref)
        return entry.position >= 0 and self.selection.is_wanted(entry)

    def leaving(self, ref: Ref) -> pb.Body | None:
        entry = self._find(ref)
        body = None if entry is None else self._tables.body(entry)
        if entry is None or body is None:
            return None
        self._remains.look_up([entry.header])
        if entry.header.core.kind == kinds.POLICY:
            return self.withholding.applied(entry.header, body)
        return self._chosen(entry.header, body)

    def _chosen(self, header: Header, body: pb.Body) -> pb.Body:
        if header.core.kind != kinds.BINDING:
            body = self._terms.revealed(header, body)
        return self.withholding.applied(header, body)

    def _policy_body(self, header: Header, stored: pb.Body, is_shown: bool) -> pb.Body | None:
        terms, needed = self._terms, self._owed.policies.get(header.ref, set())
        asked = is_shown or (self._means_policy and header.ref in self._owed.policies)
        opens: Callable[[str], bool]
        if needed is None or (asked and SOURCE in terms.reveal):
            opens = bool
        elif is_shown and terms.reveal_all:
            opens = SOURCE.__ne__ if PolicyFields(stored).has_parts else bool
        else:
            opens = needed.__contains__
        body = self.withholding.applied(header, only(stored, header.ref, opens))
        if any(one.commitment and (needed is None or one.name in needed) for one in body.fields):
            self.lack("The text of a rule that judged a shown step is withheld.")
        return body if any(not one.commitment for one in body.fields) else None

    def _bring(self, entry: NodeEntry) -> None:
        position, header = entry
        core, own = header.core, self._tables.partition
        if position < 0:
            if self.selection.follows_ancestors and (core.parents or header.under):
                party = header.ref.partition
                self.lack(f"What led to {header.ref} is for {party} to disclose or grant.")
            return
        self._runs.add(core.lineage)
        in_whole_run = self._is_listed(core.lineage)
        self._owed.bring(header, in_whole_run=in_whole_run)
        if in_whole_run and core.kind == kinds.DELEGATION and self.selection.show == NODES:
            work = delegated_lineage(core.delegation.to, header.ref.id)
            if core.delegation.to != own or not self._is_listed(work):
                self.lack(f"The delegated run {work} is for {core.delegation.to} to show.")
        if self._recovery is not None and core.kind not in kinds.OWN_EVENTS:
            self._note_recovery(entry, self._recovery.position)

    def _note_recovery(self, entry: NodeEntry, resumed: int) -> None:
        header = entry.header
        if entry.position < resumed:
            self.lack(f"{header.core.lineage} began before a recovery that lost entries.")
        elif header.judged.HasField("decision"):
            policy = self._find(header.local(header.judged.decision.policy))
            if policy is None or policy.position < resumed:
                self.lack("No policy had been set since a recovery that lost entries. Set one.")

    def _for_currency(self, size: int) -> set[int]:
        """The headers and the census of the policies prove which one was in force."""
        tables, recovery = self._tables, self._recovery
        positions = set()
        if recovery is not None and recovery.position < size and self.selection.shown:
            positions.add(recovery.position)
        if tables.partition in self._owed.deciders:
            lineage = own_lineage(tables.partition, kinds.POLICY)
            positions.update(tables.nodes.matching(Filter(size, lineage=lineage)))
            if not self._is_listed(lineage):
                self.lineages.append(lineage)
        return positions

    def _has(self, name: str) -> bool:
        return any(
            field.name == name
            for (_, header), body in bodies_with_messages(self._tables, self.selection.shown)
            if header.core.kind != kinds.POLICY
            for field in body.fields
        )

    def _sources(self) -> Iterator[int]:
        yield from self.selection.shown
        yield from (self._held(ref).position for ref in self._owed.brought)
        yield from (one.position for one in map(self._find, self._owed.policies) if one)
        # The holder of a grant can put its answers together, so all that it covers is searched.
        tables = self._tables
        yield from covered(tables, self._terms) if self._is_grant else in_runs(tables, self._runs)

    def _entries(self, positions: Iterable[int]) -> Iterator[NodeEntry]:
        for entry in entries_at(self._tables, positions):
            # Its children usually follow.
            self._remember(entry.header.ref, entry)
            yield entry

    def _find(self, ref: Ref) -> NodeEntry | None:
        if ref not in self._found:
            self._remember(ref, self._tables.find(ref))
        return self._found[ref]

    def _remember(self, ref: Ref, entry: NodeEntry | None) -> None:
        if len(self._found) >= _MOST_REMEMBERED:
            self._found.clear()
        self._found[ref] = entry

    def _held(self, ref: Ref) -> NodeEntry:
        return self._find(ref) or held(self._tables, ref)
