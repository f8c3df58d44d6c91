"""Which of a bundle's nodes, proofs and fields stay when it is narrowed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import BinaryIO

from fednode.admission.policy_fields import SOURCE
from fednode.graph import kinds
from fednode.graph.body import only
from fednode.graph.header import Header
from fednode.graph.names import is_under, own_lineage
from fednode.graph.refs import Ref
from fednode.graph.tallies import tallies_of
from fednode.proof import census
from fednode.proof.redaction.outline import Outline, Part
from fednode.proof.redaction.owed import Owed
from fednode.proof.redaction.sums import SumGuard
from fednode.proof.redaction.withholding import TOTAL, Withholding, as_withheld
from fednode.proof.rerun.standing import background_of
from fednode.proof.trusted_core.completeness import at_and_above
from fednode.proof.trusted_core.expectations import Target, relied_on
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.trusted_core.governance import event_hash, reachable
from fednode.tlog.proving import narrowed_multi
from fednode.v1 import bundle_pb2 as pb
from fednode.v1.node_pb2 import Body


class Narrowing:
    def __init__(
        self, outline: Outline, targets: Sequence[Target], names: set[str], withhold_all: bool
    ) -> None:
        self._outline = outline
        self._withhold_all = withhold_all
        self._shown = self.kept = set(outline.nodes)
        self.proofs = [part.proofs for part in outline.parts]
        self.closed: set[str] = set()
        self.other_runs: list[str] = []
        self.withholding = Withholding(names, chain(self._bodies(), self._sums(names)))
        self.withholding.check_names()
        nodes = outline.nodes.values() if outline.sums and names else ()
        policies = ((one, outline.body(one)) for one in nodes if one.core.policy.totals)
        self._guard = SumGuard(self.withholding, policies, self._bodies() if nodes else ())
        self._owed = Owed(self)
        if targets:
            lineages = {target for target in targets if isinstance(target, str)}
            refs = [target for target in targets if isinstance(target, Ref)]
            self._add_what_is_owed(self._choose(refs, lineages), lineages)

    def records(self, stream: BinaryIO) -> Iterator[pb.Record]:
        sections = zip(self._outline.parts, self.proofs, strict=True)
        stays = True
        for record in read_records(stream):
            if record.HasField("head"):
                part, proofs = next(sections)
                kept = {index for index, one in part.entries.items() if one.ref in self.kept}
                stays = bool(kept or proofs)
            if not stays or record.HasField("census") or record.HasField("history"):
                continue
            if record.HasField("entry"):
                if record.entry.index in kept:
                    yield pb.Record(entry=self._entry(record.entry, part))
            elif record.HasField("inclusion"):
                tree = part.checkpoint
                if part.anchor is not None:
                    kept.add(tree.size - 1)
                hashes = narrowed_multi(part.leaves(), tree.size, record.inclusion.hashes, kept)
                yield pb.Record(inclusion=pb.Inclusion(hashes=hashes))
                yield from (pb.Record(census=proof) for proof in proofs)
            else:
                yield record
        yield from (pb.Record(history=history) for history in self._histories())

    def header(self, ref: Ref) -> Header | None:
        return self._outline.nodes.get(ref)

    def is_shown(self, ref: Ref) -> bool:
        return ref in self._shown

    def may_bring(self, header: Header) -> bool:
        return True

    def may_open(self, header: Header) -> bool:
        return False

    def leaving(self, ref: Ref) -> Body | None:
        header = self.header(ref)
        body = None if header is None else self._outline.body(header)
        return None if header is None or body is None else self._closing(header, body)

    def _closing(self, header: Header, body: Body) -> Body:
        if self._withhold_all:
            return only(body, header.ref, lambda _: False)
        return self.withholding.applied(header, body)

    def _bodies(self) -> Iterator[tuple[Header, Body]]:
        for header in self._outline.nodes.values():
            if (body := self._outline.body(header)) is not None:
                yield header, body

    def _sums(self, names: set[str]) -> Iterator[tuple[Header, Body]]:
        for ref, header in self._outline.nodes.items():
            if tallies_of(header.core):
                yield header, as_withheld(self._outline.sums.get(ref, {}), names)

    def _choose(self, refs: Sequence[Ref], lineages: set[str]) -> set[Ref]:
        nodes, histories = self._outline.nodes, self._outline.histories
        pending = [ref for ref in refs if ref in nodes]
        if histories:
            behind = reachable((nodes[ref].envelope.history for ref in pending), histories)
            events = {histories[digest].event for digest in behind if digest in histories}
            pending += (ref for ref, header in nodes.items() if event_hash(header) in events)
        kept = set(pending)
        while pending:
            fresh = {ref for ref in nodes[pending.pop()].parents if ref in nodes} - kept
            kept |= fresh
            pending += fresh
        kept.update(ref for ref, one in nodes.items() if _is_within(one, lineages))
        # What was only brought along came without its past, which a shown node would owe.
        bare = {ref for ref in background_of(nodes, {*refs}) & kept if self._lacks_past(nodes[ref])}
        while bare and (alone := bare - background_of({ref: nodes[ref] for ref in kept}, set())):
            kept -= alone
            bare -= alone
        kept |= self._about(kinds.OUTCOME, kept)
        return kept | self._about(kinds.ERASURE, kept)

    def _lacks_past(self, header: Header) -> bool:
        """Nothing is dropped from a run that is listed, as that one came with all it owes."""
        outline = self._outline
        if _is_within(header, {proof.lineage for part in outline.parts for proof in part.proofs}):
            return False
        cited = [outline.nodes.get(ref) for ref in relied_on(header)]
        rules = [one for one in cited if one and one.core.kind == kinds.BINDING]
        rules += [header] if header.judged.predicate else []
        return None in cited or any(outline.body(one) is None for one in rules)

    def _add_what_is_owed(self, chosen: set[Ref], lineages: set[str]) -> None:
        nodes, owed = self._outline.nodes, self._owed
        taken = self._taken_by(chosen)
        messages = {ref for ref in taken if nodes[ref].core.kind in kinds.MESSAGES}
        self._shown = chosen | messages | self._about(kinds.ERASURE, messages)
        # What its own owner showed is no mere copy, and still owes what it did before.
        parts = (part for part in self._outline.parts if part.anchor is not None)
        first_hand = taken.intersection(one.ref for part in parts for one in part.entries.values())
        owed.deciders.update(ref.partition for ref in first_hand)
        owing = chosen | (messages & first_hand)
        shown = [header for ref, header in nodes.items() if ref in owing]
        for header in shown:
            owed.bring(header, in_whole_run=_is_within(header, lineages))
        owed.bring_approvals()
        owed.open_rules(shown)
        self.withholding.copies.clear()
        policies = {own_lineage(partition, kinds.POLICY) for partition in owed.deciders}
        self.kept = self._shown | owed.brought.keys() | taken
        bindings = {ref for ref, one in owed.brought.items() if one.core.kind == kinds.BINDING}
        self.kept |= self._about(kinds.ERASURE, bindings)
        self.kept.update(
            ref
            for ref, one in nodes.items()
            if one.core.lineage in policies
            or (one.core.kind == kinds.RECOVERY and ref.partition in owed.deciders)
        )
        self.proofs = [_proofs_within(part, lineages | policies) for part in self._outline.parts]
        self.other_runs = runs_named_by(owed.brought.values())

    def _taken_by(self, children: set[Ref]) -> set[Ref]:
        nodes = self._outline.nodes
        return {
            parent
            for child in children
            for parent in nodes[child].parents
            if parent.partition != child.partition and parent in nodes
        }

    def _about(self, kind: str, subjects: set[Ref]) -> set[Ref]:
        nodes = self._outline.nodes.items()
        return {ref for ref, one in nodes if one.core.kind == kind and one.parents[0] in subjects}

    def _entry(self, entry: pb.Entry, part: Part) -> pb.Entry:
        header = part.entries[entry.index]
        body = self._wanted(header, entry.body) if entry.HasField("body") else None
        self.withholding.note_header(header, body)
        opened = {one.name: one for one in entry.sums}
        stays = header.ref in self._shown and not self._withhold_all
        sums = self._guard.leaving(header, opened) if stays and opened else []
        self.closed.update(TOTAL + name for name in opened.keys() - {one.name for one in sums})
        if body is None:
            return pb.Entry(index=entry.index, header=entry.header, sums=sums)
        left = self._closing(header, body)
        pairs = zip(body.fields, left.fields, strict=True)
        closed = {was.name for was, now in pairs if now.commitment and not was.commitment}
        self.closed |= {SOURCE} if closed and header.core.kind == kinds.POLICY else closed
        return pb.Entry(index=entry.index, header=entry.header, body=left, sums=sums)

    def _wanted(self, header: Header, body: Body) -> Body | None:
        if header.ref in self._shown:
            return body
        if header.ref in self._owed.policies:
            needed = self._owed.policies[header.ref]
            return body if needed is None else only(body, header.ref, needed.__contains__)
        opens = self._owed.opens(header)
        return None if opens is None else only(body, header.ref, opens)

    def _histories(self) -> list[pb.History]:
        nodes, histories = self._outline.nodes, self._outline.histories
        if not histories:
            return []
        gone = {event_hash(header) for ref, header in nodes.items() if ref not in self.kept}
        left = {digest: one for digest, one in histories.items() if one.event not in gone}
        reached = reachable((nodes[ref].envelope.history for ref in self.kept), left)
        return [left[digest] for digest in sorted(reached & left.keys())]


def runs_named_by(headers: Iterable[Header]) -> list[str]:
    return sorted({one.core.lineage for one in headers if one.core.kind not in kinds.OWN_EVENTS})


def _is_within(header: Header, lineages: set[str]) -> bool:
    return not lineages.isdisjoint(at_and_above(header.core.lineage))


def _proofs_within(part: Part, lineages: set[str]) -> list[pb.CensusProof]:
    """A proof of more than is kept would name other runs, so it is cut down to what is."""
    kept = {}
    for proof in part.proofs:
        if lineages.intersection(at_and_above(proof.lineage)):
            kept[proof.lineage] = proof
            continue
        for lineage in sorted(lineages):
            if is_under(lineage, proof.lineage):
                kept[lineage] = census.narrowed(proof, lineage)
    return list(kept.values())
