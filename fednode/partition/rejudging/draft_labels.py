"""The labels that each recorded node would have had under a draft policy.

A step's own label is taken to be the policy's if the policy that judged it declares that label.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import copy
from typing import NamedTuple

from fednode.admission.case import Case
from fednode.graph import kinds
from fednode.graph.envelope import gives_run_labels, labels_reaching
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.refs import Ref
from fednode.partition.commit import labels_from_policy
from fednode.v1 import node_pb2 as pb


class _Labels(NamedTuple):
    own: tuple[str, ...]
    # Qualified, as in its envelope.
    carried: tuple[str, ...]


class DraftLabels:
    """Give it a log's nodes in order: each to `give`, and then to `keep`."""

    def __init__(self) -> None:
        # Only the nodes whose labels would differ.
        self._changed: dict[Ref, _Labels] = {}
        # By run, the labels that it held, and those that it would hold.
        self._held: dict[str, set[str]] = defaultdict(set)
        self._would_hold: dict[str, set[str]] = defaultdict(set)

    def applied(self, header: Header) -> Header:
        if (labels := self._changed.get(header.ref)) is None:
            return header
        core, envelope = copy(header.core), copy(header.envelope)
        core.labels[:], envelope.labels[:] = labels
        if core.kind == kinds.REFUSAL:
            core.refusal.candidate.labels[:] = labels.own
        return Header(header.raw, core, envelope, header.ref)

    def give(self, node: Header, case: Case, declared: Collection[str]) -> None:
        """To `case.core`. `declared` are the labels of the policy that judged the node."""
        core = case.core
        own = set(core.labels).difference(declared)
        if core.kind != kinds.APPROVAL and self._took_run_labels(node):
            prefix = qualify(core.partition, "")
            inherited = {label for parent in case.parents for label in parent.envelope.labels}
            lacking = self._would_hold.get(core.lineage, set()) - inherited
            own.update(one.removeprefix(prefix) for one in lacking if one.startswith(prefix))
        if (refusal := _refusal_repeated(case)) is not None:
            own.update(refusal.core.labels)
        core.labels[:] = sorted(own)
        labels_from_policy.add(case)

    def keep(self, node: Header, core: pb.Core, parents: Sequence[Header]) -> None:
        """`core` and `parents` are as under the draft."""
        lineage = core.lineage
        carried = labels_reaching(core, parents) - _cleared_by(node.core)
        labels = _Labels(tuple(core.labels), tuple(sorted(carried)))
        if labels != (tuple(node.core.labels), tuple(node.envelope.labels)):
            self._changed[node.ref] = labels
        if not gives_run_labels(node.core):
            return
        is_done = node.core.outcome.status == "ok"
        is_immediate = core.kind in (kinds.MUTATION, kinds.ZONE_TRANSITION)
        freed = _cleared_by(parents[0].core if is_done else core) if is_done or is_immediate else ()
        for runs, gained in ((self._held, node.envelope.labels), (self._would_hold, carried)):
            if gained or lineage in runs:
                runs[lineage].difference_update(freed)
                runs[lineage].update(gained)

    def _took_run_labels(self, node: Header) -> bool:
        """The record tells only of a step that lacks a label which its run held."""
        held = self._held.get(node.core.lineage, set())
        return held <= {*node.envelope.labels, *_cleared_by(node.core)}


def _cleared_by(core: pb.Core) -> set[str]:
    return {qualify(core.partition, label) for label in core.clears}


def _refusal_repeated(case: Case) -> Header | None:
    place = case.core.partition, case.core.lineage
    for parent in case.parents:
        core = parent.core
        if core.kind == kinds.APPROVAL and (core.partition, core.lineage) == place:
            refusal = case.facts.header(parent.parents[0])
            if refusal.core.body == case.core.body:
                return refusal
    return None
