"""Ties each approval and denial to its refusal, and an approval to the retries that it let in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fednode.admission.state import RetriedRefusal, retry_by
from fednode.graph import kinds
from fednode.graph.node import Node

NOTE_FIELD = "note"


class Approved(NamedTuple):
    refusal: Node
    approval: Node
    # A retry may itself have been refused.
    retries: list[Node]


def approvals_by_ref(nodes: Mapping[str, Node]) -> dict[str, list[Approved]]:
    """Each is listed under its refusal, its approval and every retry."""
    found = {
        node.ref: Approved(refusal, node, []) for refusal, node in _about(nodes, kinds.APPROVAL)
    }
    refusals = {one.refusal.header.ref: one.refusal.header for one in found.values()}
    for node in nodes.values() if found else ():
        parents = [found[ref].approval.header for ref in node.parents if ref in found]
        if retry := retry_by(node.header.judged, parents, refusals.get):
            for approval in retry.approvals:
                found[str(approval.ref)].retries.append(node)
    by_ref: dict[str, list[Approved]] = defaultdict(list)
    for one in found.values():
        for node in (one.refusal, one.approval, *one.retries):
            by_ref[node.ref].append(one)
    return dict(by_ref)


def denials_by_refusal(nodes: Mapping[str, Node]) -> dict[str, Node]:
    return {refusal.ref: denial for refusal, denial in _about(nodes, kinds.DENIAL)}


def counted_for(step: Node, approved: Sequence[Approved]) -> list[Node]:
    """Of those that are listed under the step, the approvals that it was judged with."""
    used = [one for one in approved if step in one.retries]
    headers = [one.approval.header for one in used]
    if not used or RetriedRefusal(used[0].refusal.header, headers).is_void_for(step.header.judged):
        return []
    return [one.approval for one in used]


def _about(nodes: Mapping[str, Node], kind: str) -> Iterator[tuple[Node, Node]]:
    """Each node of that kind, after its refusal."""
    for node in nodes.values():
        refusal = nodes.get(node.parents[0]) if node.kind == kind else None
        if refusal and refusal.kind == kinds.REFUSAL and _run_of(refusal) == _run_of(node):
            yield refusal, node


def _run_of(node: Node) -> tuple[str, str]:
    return node.partition, node.lineage
