"""Ties each approval to the refusal that it answers, and to the retries that it let in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fednode.admission.state import is_retry
from fednode.graph import kinds
from fednode.graph.node import Node


class Approved(NamedTuple):
    refusal: Node
    approval: Node
    # A retry may itself have been refused.
    retries: list[Node]


def approvals_by_ref(nodes: Mapping[str, Node]) -> dict[str, list[Approved]]:
    """Each is listed under its refusal, its approval and every retry."""
    found: dict[str, Approved] = {}
    for ref, node in nodes.items():
        refusal = nodes.get(node.parents[0]) if node.kind == kinds.APPROVAL else None
        if refusal and refusal.kind == kinds.REFUSAL and _run_of(refusal) == _run_of(node):
            found[ref] = Approved(refusal, node, [])
    for node in nodes.values() if found else ():
        for one in filter(None, map(found.get, node.parents)):
            if is_retry(node.header.judged, one.approval.header, one.refusal.header):
                one.retries.append(node)
    by_ref: dict[str, list[Approved]] = defaultdict(list)
    for one in found.values():
        for node in (one.refusal, one.approval, *one.retries):
            by_ref[node.ref].append(one)
    return dict(by_ref)


def _run_of(node: Node) -> tuple[str, str]:
    return node.partition, node.lineage
