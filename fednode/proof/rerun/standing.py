"""Why each node is in the bundle, which decides how much the bundle owes for it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.evidence import ProvenFacts
from fednode.proof.trusted_core.expectations import relied_on


def background_of(nodes: Mapping[Ref, Header], complete: Container[Ref]) -> set[Ref]:
    """Those that are here because another node rests on them. Owing their past has no end."""
    rest = {ref for ref in nodes if ref not in complete}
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


class _Headers(Mapping[Ref, Header]):
    def __init__(self, evidence: ProvenFacts) -> None:
        self._nodes = evidence.nodes

    def __getitem__(self, ref: Ref) -> Header:
        return self._nodes[ref].header

    def __iter__(self) -> Iterator[Ref]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


class Standing:
    """`complete` are the nodes of whole runs and expected ancestries. `named` were asked for."""

    def __init__(
        self, evidence: ProvenFacts, complete: Container[Ref], named: Container[Ref]
    ) -> None:
        self.complete = complete
        self._named = named
        self.background = background_of(_Headers(evidence), complete)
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
