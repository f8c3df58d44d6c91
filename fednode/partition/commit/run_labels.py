"""The labels that a run holds, and the nodes that carry them.

Invariant: a label on an admitted step or an outcome stays with the run until a step that clears
it, and that descends from each of its carriers, has taken effect.

Two sets of marks are a fold over the run. The *ends* are the carriers that no later carrier
descends from, grouped by their labels so that a clear reads only its own. The *sources* are a few
carriers that have every label between them, which is all that any other step reads.

A third set, the *gains*, outlives a clear. If a step or an outcome has a label that one of its
ancestors lacks, then a gain in its run has that label, and is newer than that ancestor.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import count
from operator import attrgetter
from sys import maxsize
from typing import Protocol

from fednode.admission.builtin.authority import offered
from fednode.admission.builtin.zones import inherited_zone, starting_zone
from fednode.admission.case import BINDING
from fednode.errors import AlreadyRecorded, ApprovalOutdated, InvalidInput
from fednode.graph import kinds
from fednode.graph.envelope import gives_run_labels, labels_reaching
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.refs import Ref
from fednode.graph.validate import MAX_PARENTS
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.constraints import check_runner
from fednode.partition.commit.draft import name_set
from fednode.partition.commit.envelope_overflow import held_labels
from fednode.partition.query import held, visible
from fednode.store.store import Store
from fednode.store.tables.filing import prefixes_below
from fednode.store.tables.nodes import Entry, chunks
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

END, SOURCE, FIRST, GAIN = ROLES = ("label-end", "label-source", "label-first", "label-gain")
# Set in `meta` once the marks cover the whole log.
TRACKED = "labels-tracked"

# These do their work by being admitted, and no outcome follows.
_IMMEDIATE = {kinds.MUTATION, kinds.ZONE_TRANSITION}
_GAINING = kinds.STEPS | {kinds.OUTCOME}


class Marks(Protocol):
    def find(self, ref: Ref) -> Entry | None: ...

    def marked(self, role: str, name: str = "") -> Entry | None: ...

    def marked_between(self, role: str, low: str, high: str, limit: int) -> list[Entry]:
        """Those with the last names between the two, in the order of the log."""

    def mark(self, role: str, name: str, entry: Entry) -> None: ...

    def unmark(self, role: str, name: str) -> None: ...


def labels_of(node: Header) -> set[str]:
    return set(node.envelope.labels[:])


def sources(marks: Marks, lineage: str) -> list[Entry]:
    found: list[Entry] = []
    for slot in count():
        if (entry := marks.marked(SOURCE, f"{lineage} {slot}")) is None:
            break
        found.append(entry)
    return found


def ends_with(marks: Marks, lineage: str, labels: set[str]) -> list[Entry]:
    """Those that carry one of the labels, in the order of the log."""
    groups = [_group(end) for end in _newest_ends(marks, lineage) if labels & labels_of(end.header)]
    ends = (end for one in groups for end in marks.marked_between(END, one, f"{one}!", maxsize))
    return sorted(ends, key=attrgetter("position"))


def _newest_ends(marks: Marks, lineage: str) -> list[Entry]:
    """One of each group, in the order of the log."""
    found: list[Entry] = []
    high = f"{lineage}!"
    while newest := marks.marked_between(END, f"{lineage} ", high, 1):
        found += newest
        high = _group(newest[0])
    return sorted(found, key=attrgetter("position"))


def note_labels(marks: Marks, entry: Entry, parents: Sequence[Entry]) -> None:
    header = entry.header
    core, lineage = header.core, header.core.lineage
    if header.envelope.labels and core.kind in _GAINING:
        _note_gain(marks, entry, parents)
    if not gives_run_labels(core):
        return
    if core.kind in _IMMEDIATE and core.clears:
        _free(marks, header, labels_of(header))
    elif core.outcome.status == "ok" and parents[0].header.core.clears:
        _free(marks, parents[0].header, labels_of(header))
    if not header.envelope.labels:
        return
    labels = labels_of(header)
    for parent in parents:
        if _is_carrier(parent, lineage) and labels_of(parent.header) <= labels:
            marks.unmark(END, _end(parent))
    marks.mark(END, _end(entry), entry)
    if marks.marked(FIRST, lineage) is None:
        marks.mark(FIRST, lineage, entry)
    held = sources(marks, lineage)
    # A node that only inherits is no better an answer to where a label came from.
    is_origin = core.labels or (core.kind == kinds.OUTCOME and _is_among(parents[0], held))
    if is_origin or not any(labels <= labels_of(one.header) for one in held):
        _store(marks, lineage, held, _with(held, entry))


def _note_gain(marks: Marks, entry: Entry, parents: Sequence[Entry]) -> None:
    """What comes from another run, or through another kind of node, counts as gained here."""
    core, labels = entry.header.core, labels_of(entry.header)
    if not all(
        _is_carrier(parent, core.lineage)
        and parent.header.core.kind in _GAINING
        and labels <= labels_of(parent.header)
        for parent in parents
    ):
        digest = _digest(entry)
        for place in (*prefixes_below(core.partition, core.lineage), core.partition):
            marks.mark(GAIN, f"{place} {digest}", entry)


def _free(marks: Marks, step: Header, left: set[str]) -> None:
    """The peer makes each end a parent of a clearing step, unless its parents were chosen."""
    core = step.core
    answered = left | {qualify(core.partition, label) for label in core.clears}
    for parent in filter(None, map(marks.find, step.parents)):
        if _is_carrier(parent, core.lineage) and labels_of(parent.header) <= answered:
            marks.unmark(END, _end(parent))
    remaining: list[Entry] = []
    for end in _newest_ends(marks, core.lineage):
        remaining = _with(remaining, end)
    _store(marks, core.lineage, sources(marks, core.lineage), remaining)


def _with(held: Sequence[Entry], new: Entry) -> list[Entry]:
    """Each source has a label that no newer one has, so there are no more of them than labels."""
    kept, covered = [new], labels_of(new.header)
    for one in held:
        if not (labels := labels_of(one.header)) <= covered:
            kept.append(one)
            covered |= labels
    return kept


def _store(marks: Marks, lineage: str, old: Sequence[Entry], new: Sequence[Entry]) -> None:
    for slot, entry in enumerate(new):
        marks.mark(SOURCE, f"{lineage} {slot}", entry)
    for slot in range(len(new), len(old)):
        marks.unmark(SOURCE, f"{lineage} {slot}")


def _is_carrier(entry: Entry, lineage: str) -> bool:
    header = entry.header
    return entry.position >= 0 and header.core.lineage == lineage and bool(header.envelope.labels)


def _is_among(entry: Entry, others: Sequence[Entry]) -> bool:
    return any(other.position == entry.position for other in others)


def _group(entry: Entry) -> str:
    return f"{entry.header.core.lineage} {_digest(entry)}"


def _digest(entry: Entry) -> str:
    return sha256("\n".join(entry.header.envelope.labels).encode()).hexdigest()[:32]


def _end(entry: Entry) -> str:
    return f"{_group(entry)} {entry.position:019}"


def track_labels(store: Store) -> None:
    """Once, for a store that was written before runs held their labels."""

    def fold(transaction: Transaction) -> None:
        for entry in _entries(transaction):
            header = entry.header
            if header.envelope.labels or header.core.kind == kinds.OUTCOME:
                parents = [one for one in map(transaction.find, header.parents) if one]
                note_labels(transaction, entry, parents)
        transaction.meta.set(TRACKED, "yes")

    with store.reading() as tables:
        is_tracked = tables.meta.get(TRACKED)
    if not is_tracked:
        store.write(fold)


def _entries(transaction: Transaction) -> Iterator[Entry]:
    for chunk in chunks(range(transaction.frontier.size)):
        yield from transaction.nodes.entries(chunk)


# Gives a step the labels of its run, and gives a resend or a retry what its model was given.


def add_labels(transaction: Transaction, core: pb.Core, parents: list[Entry]) -> None:
    """For a step that is placed. It gains a parent for a label, or else the label itself."""
    carriers = sources(transaction, core.lineage)
    if not carriers:
        return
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
    transaction: Transaction, core: pb.Core, parents: list[Entry], earlier: Entry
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
    parents: list[Entry],
    refusal: Entry,
    earlier: Entry | None,
) -> None:
    """An approval is for the step as it was refused, and not for one with a further label."""
    candidate = refusal.header.judged
    approval = next(one for one in parents if one.header.parents[:1] == [refusal.header.ref])
    if earlier is None:
        since = (
            one for one in sources(transaction, core.lineage) if one.position > refusal.position
        )
        check_no_label_gained(refusal.header, [one.header for one in (*since, *parents)])
    if set(core.labels) <= set(candidate.labels):
        core.labels[:] = candidate.labels
    entries = [*(held(transaction, ref) for ref in refusal.header.parents), approval]
    _set_parents(core, parents, [*candidate.parents, pb.Link(id=approval.header.ref.id)], entries)


def check_no_label_gained(refusal: Header, carriers: Sequence[Header]) -> None:
    if gained := set().union(*map(labels_of, carriers)) - labels_of(refusal):
        raise ApprovalOutdated(
            f"the run has gained the label {min(gained)!r:.200} since {refusal.ref} was refused"
        )


def _set_parents(
    core: pb.Core, parents: list[Entry], links: Sequence[pb.Link], entries: Sequence[Entry]
) -> None:
    del core.parents[:]
    core.parents.extend(links)
    parents[:] = entries


# Labels that a running step has put on its result.
#
# The peer keeps them until the outcome, so that they survive the step's process: if that is
# killed, the outcome that an operator gives has them too.


def label_result(store: Store, request: api.LabelResultRequest, caller: Caller) -> None:
    caller.check_kind(kinds.TOOL)

    def keep(transaction: Transaction) -> None:
        step = visible(transaction, Ref.parse(request.step), caller, transaction.frontier.size)
        if step.position < 0 or step.header.core.kind not in kinds.STEPS:
            raise InvalidInput(f"{request.step} is no step of this partition")
        check_runner(transaction, step, caller.actor, caller)
        for outcome in transaction.nodes.about(step.position, kinds.OUTCOME):
            raise AlreadyRecorded(f"{request.step} has its outcome: {outcome.header.ref}")
        labels = held_labels([*_kept(transaction, step), *request.labels])
        transaction.meta.set(_name(step), json.dumps(labels))

    store.write(keep)


def settle_labels(
    transaction: Transaction, outcome: pb.Core, step: Entry, *, resolved: bool
) -> None:
    """The step's own program names its labels itself. An operator cannot know them."""
    if resolved:
        outcome.labels[:] = held_labels([*outcome.labels, *_kept(transaction, step)])
    elif outcome.labels:
        transaction.meta.delete(_name(step))


def _kept(transaction: Transaction, step: Entry) -> list[str]:
    labels: list[str] = json.loads(transaction.meta.get(_name(step)) or "[]")
    return labels


def _name(step: Entry) -> str:
    return f"result labels {step.position}"
