"""Gives a step the labels of its run, and gives a resend or a retry what its model was given."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.builtin.authority import offered
from fednode.admission.builtin.zones import inherited_zone, starting_zone
from fednode.admission.state import BINDING
from fednode.errors import ApprovalOutdated
from fednode.graph import kinds
from fednode.graph.envelope import labels_reaching
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.proposal import name_set
from fednode.graph.validate import MAX_PARENTS
from fednode.partition.label_index import FIRST, ends_with, labels_of, sources
from fednode.partition.query import held
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb


def add_labels(
    transaction: Transaction, core: pb.Core, parents: list[NodeEntry], carriers: Sequence[NodeEntry]
) -> None:
    """For a step that is placed. It gains a parent for a label, or else the label itself."""
    headers = [parent.header for parent in parents]
    reaching = labels_reaching(core, headers)
    own = qualify(core.partition, "")
    # A clear frees the run only of the carriers that it descends from.
    clearing = {own + label for label in core.clears}
    ends = ends_with(transaction, core.lineage, clearing) if clearing else []
    taken = {parent.position for parent in parents}
    takes_parents = _takes_parents(transaction, core, headers)
    for is_end, carrier in [*((True, one) for one in ends), *((False, one) for one in carriers)]:
        labels = labels_of(carrier.header)
        if carrier.position in taken or not (labels & clearing if is_end else labels - reaching):
            continue
        if takes_parents and _changes_nothing(core, carrier.header, headers):
            core.parents.add(id=carrier.header.ref.id)
            parents.append(carrier)
            taken.add(carrier.position)
        else:
            lacking = (one.removeprefix(own) for one in labels - reaching if one.startswith(own))
            core.labels[:] = name_set("a label", [*core.labels, *lacking])
            labels = {label for label in labels if label.startswith(own)}
        reaching |= labels


def _takes_parents(transaction: Transaction, core: pb.Core, parents: Sequence[Header]) -> bool:
    """A fan-out, a plan and a topology all count parents, and so does a join of zones."""
    return (
        core.kind != kinds.DELEGATION
        and transaction.marked(BINDING, core.lineage) is None
        and inherited_zone(core.partition, parents) in (None, starting_zone(core))
    )


def _changes_nothing(core: pb.Core, carrier: Header, parents: Sequence[Header]) -> bool:
    place = core.partition, core.lineage
    return (
        carrier.core.zone == starting_zone(core) != ""
        and offered(*place, [carrier]) <= offered(*place, parents)
        and len(core.parents) < MAX_PARENTS - 1
    )


def repeat_additions(
    transaction: Transaction, core: pb.Core, parents: list[NodeEntry], earlier: NodeEntry
) -> None:
    """What a resend lacks of the stored node is no conflict, if the peer could have added it."""
    stored = earlier.header.judged
    first = transaction.marked(FIRST, core.lineage)
    if first is None or first.position >= earlier.position:
        return
    if set(core.labels) <= set(stored.labels):
        core.labels[:] = stored.labels
    entries = [held(transaction, ref) for ref in earlier.header.parents]
    given = {link.SerializeToString() for link in core.parents}
    links = [link.SerializeToString() for link in stored.parents]
    added = (one.header for one, link in zip(entries, links, strict=True) if link not in given)
    if given <= {*links} and all(
        one.core.lineage == core.lineage and one.envelope.labels for one in added
    ):
        _set_parents(core, parents, stored.parents, entries)


def repeat_refused(
    transaction: Transaction,
    core: pb.Core,
    parents: list[NodeEntry],
    refusal: NodeEntry,
    earlier: NodeEntry | None,
) -> None:
    """An approval is for the step as it was refused, and not for one with a further label."""
    candidate = refusal.header.judged
    approvals = [
        one
        for one in parents
        if one.header.core.kind == kinds.APPROVAL and one.header.parents[0] == refusal.header.ref
    ]
    if earlier is None:
        since = (
            one for one in sources(transaction, core.lineage) if one.position > refusal.position
        )
        check_no_label_gained(refusal.header, [one.header for one in (*since, *parents)])
    if set(core.labels) <= set(candidate.labels):
        core.labels[:] = candidate.labels
    entries = [*(held(transaction, ref) for ref in refusal.header.parents), *approvals]
    links = (pb.Link(id=approval.header.ref.id) for approval in approvals)
    _set_parents(core, parents, [*candidate.parents, *links], entries)


def check_no_label_gained(refusal: Header, carriers: Sequence[Header]) -> None:
    if gained := set().union(*map(labels_of, carriers)) - labels_of(refusal):
        raise ApprovalOutdated(
            f"the run has gained the label {min(gained)!r:.200} since {refusal.ref} was refused"
        )


def _set_parents(
    core: pb.Core, parents: list[NodeEntry], links: Sequence[pb.Link], entries: Sequence[NodeEntry]
) -> None:
    del core.parents[:]
    core.parents.extend(links)
    parents[:] = entries
