"""Why each node is in the bundle, which decides how much the bundle owes for it."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.evidence import Evidence
from fednode.proof.findings import Findings


def relied_on(header: Header) -> Iterator[Ref]:
    """Beside its parents and its policy, the nodes that a decision is made again from."""
    yield from (header.local(cite.id) for cite in header.judged.decision.cites[:])
    if header.under is not None:
        yield header.under


class Standing:
    """`complete` are the nodes of whole runs, and those that the auditor expected."""

    def __init__(self, evidence: Evidence, complete: set[Ref]) -> None:
        self.complete = complete
        self._evidence = evidence
        # Here only because another node rests on it. Owing its past would have no end.
        self.background: set[Ref] = set()
        for node in evidence.nodes.values():
            lineage = node.header.core.lineage
            self.background.update(relied_on(node.header))
            for ref in node.parents:
                parent = None if ref in complete else evidence.header(ref)
                if parent is not None and parent.core.lineage != lineage:
                    self.background.add(ref)
        self.background = {ref for ref in self.background if ref in evidence.nodes} - complete
        for kind in (kinds.APPROVAL, kinds.REFUSAL):
            self.background |= set(self._parents(self.background, kind)) - complete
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

    def _parents(self, children: set[Ref], kind: str) -> Iterator[Ref]:
        for child in children:
            for ref in self._evidence.nodes[child].parents:
                if (parent := self._evidence.header(ref)) is not None and parent.core.kind == kind:
                    yield ref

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
            or node.header.core.kind == kinds.RECOVERY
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
