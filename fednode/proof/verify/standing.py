"""Why each node is in the bundle, which decides how much the bundle owes for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.verify.evidence import Evidence
from fednode.proof.verify.findings import Findings


def relied_on(header: Header) -> Iterator[Ref]:
    """Beside its parents and its policy, the nodes that a decision is made again from."""
    yield from (header.local(cite.id) for cite in header.judged.decision.cites[:])
    if header.under is not None:
        yield header.under


def background_of(nodes: Mapping[Ref, Header], complete: set[Ref]) -> set[Ref]:
    """Those that are here because another node rests on them. Owing their past has no end."""
    rest = nodes.keys() - complete
    if not rest:
        return rest
    found = {
        ref
        for header in nodes.values()
        for ref in header.parents
        if ref in rest and nodes[ref].core.lineage != header.core.lineage
    }
    found |= rest.intersection(ref for header in nodes.values() for ref in relied_on(header))
    for kind in (kinds.APPROVAL, kinds.REFUSAL):
        parents = rest.intersection(ref for child in found for ref in nodes[child].parents)
        found |= {ref for ref in parents if nodes[ref].core.kind == kind}
    return found


class Standing:
    """`complete` are the nodes of whole runs and expected ancestries. `named` were asked for."""

    def __init__(self, evidence: Evidence, complete: set[Ref], named: set[Ref]) -> None:
        self.complete = complete
        self._named = named
        self._evidence = evidence
        headers = {ref: node.header for ref, node in evidence.nodes.items()}
        self.background = background_of(headers, complete)
        # Another partition's copy, which comes with nothing of its owner's inside.
        self.copies = {
            ref
            for child, node in evidence.nodes.items()
            for ref in (*node.parents, node.header.under)
            if ref is not None
            and ref.partition != child.partition
            and ref in evidence.nodes
            and not evidence.nodes[ref].anchored
        }

    def needs_its_owner(self, copy: Header) -> bool:
        """A copy stands in as an ancestor, unless it is a delegate's work, which was asked for."""
        return copy.ref in self._named or (copy.ref in self.complete and copy.under is not None)

    def note_selection(self, findings: Findings) -> None:
        """What a disclosure brings along for the complete nodes is no selection of its own."""
        nodes = self._evidence.nodes
        rest = {ref: node for ref, node in nodes.items() if ref not in self.complete}
        if not rest:
            return
        brought = {
            ref
            for ref, node in nodes.items()
            if ref not in rest
            or node.header.core.kind in (kinds.RECOVERY, kinds.CENSUS)
            or (node.header.core.kind == kinds.OUTCOME and node.parents[0] in self.complete)
        }
        pending = list(brought)
        while pending:
            header = nodes[pending.pop()].header
            policy = header.local(header.judged.decision.policy)
            for ref in (*header.parents, *relied_on(header), policy):
                if ref in rest and ref not in brought:
                    brought.add(ref)
                    pending.append(ref)
        for ref, node in rest.items():
            # An erasure goes with its subject.
            subject = node.parents[0] if node.header.core.kind == kinds.ERASURE else ref
            if subject not in brought:
                findings.gap("selection", ref)
