"""The labels that a run holds, and the nodes that carry them.

Invariant: a label on an admitted step or an outcome stays with the run until a step that clears
it, and that descends from each of its carriers, has taken effect.

Two sets of marks are a fold over the run. The *ends* are the carriers that no later carrier
descends from, grouped by their labels so that a clear reads only its own. The *sources* are a few
carriers that have every label between them, which is all that any other step reads.

A third set, the *gains*, outlives a clear. For each label it has the newest gain in the run, and
the newest in it or below it. If a step or an outcome has a label that one of its ancestors lacks,
then its run's gain of that label is newer than that ancestor. An approval is never one, since no
outcome may cite it. Among them is also the run's first carrier of each label of another partition,
which cannot be declared, so that its parent can bring the label to another run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import count
from operator import attrgetter
from sys import maxsize
from typing import Protocol

from fednode.graph import kinds
from fednode.graph.envelope import gives_run_labels
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.refs import Ref
from fednode.store.store import Store
from fednode.store.tables.filing import GAIN, gain_name, prefixes_below
from fednode.store.tables.nodes import NodeEntry, chunks
from fednode.store.transaction import Transaction

END, SOURCE, FIRST = "label-end", "label-source", "label-first"
ROLES = (END, SOURCE, FIRST, GAIN)
# Set in `meta` once the marks cover the whole log.
TRACKED = "labels-tracked"

# These do their work by being admitted, and no outcome follows.
_IMMEDIATE = {kinds.MUTATION, kinds.ZONE_TRANSITION}


class MarkWriter(Protocol):
    def find(self, ref: Ref) -> NodeEntry | None: ...

    def marked(self, role: str, name: str = "") -> NodeEntry | None: ...

    def marked_between(self, role: str, low: str, high: str, limit: int) -> list[NodeEntry]:
        """Those with the last names between the two, in the order of the log."""

    def mark(self, role: str, name: str, entry: NodeEntry) -> None: ...

    def unmark(self, role: str, name: str) -> None: ...


def labels_of(node: Header) -> set[str]:
    return set(node.ancestry.labels[:])


def sources(marks: MarkWriter, lineage: str) -> list[NodeEntry]:
    found: list[NodeEntry] = []
    for slot in count():
        if (entry := marks.marked(SOURCE, f"{lineage} {slot}")) is None:
            break
        found.append(entry)
    return found


def ends_with(marks: MarkWriter, lineage: str, labels: set[str]) -> list[NodeEntry]:
    """Those that carry one of the labels, in the order of the log."""
    groups = [_group(end) for end in _newest_ends(marks, lineage) if labels & labels_of(end.header)]
    ends = (end for one in groups for end in marks.marked_between(END, one, f"{one}!", maxsize))
    return sorted(ends, key=attrgetter("position"))


def _newest_ends(marks: MarkWriter, lineage: str) -> list[NodeEntry]:
    """One of each group, in the order of the log."""
    found: list[NodeEntry] = []
    high = f"{lineage}!"
    while newest := marks.marked_between(END, f"{lineage} ", high, 1):
        found += newest
        high = _group(newest[0])
    return sorted(found, key=attrgetter("position"))


def note_labels(marks: MarkWriter, entry: NodeEntry, parents: Sequence[NodeEntry]) -> None:
    header = entry.header
    core, lineage = header.core, header.core.lineage
    if header.ancestry.labels and core.kind in kinds.WORK:
        _note_gain(marks, entry, parents)
    if not gives_run_labels(core):
        return
    if core.kind in _IMMEDIATE and core.clears:
        _free(marks, header, labels_of(header))
    elif core.outcome.status == "ok" and parents[0].header.core.clears:
        _free(marks, parents[0].header, labels_of(header))
    if not header.ancestry.labels:
        return
    labels = labels_of(header)
    _note_arrivals(marks, entry, parents)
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


def _note_gain(marks: MarkWriter, entry: NodeEntry, parents: Sequence[NodeEntry]) -> None:
    """What comes from another run, or through another kind of node, counts as gained here."""
    core, labels = entry.header.core, labels_of(entry.header)
    gained: set[str] = set()
    for parent in parents:
        hands_on = _is_carrier(parent, core.lineage) and parent.header.core.kind in kinds.WORK
        gained |= labels - labels_of(parent.header) if hands_on else labels
    for label in gained:
        for place in (*prefixes_below(core.partition, core.lineage), core.partition):
            marks.mark(GAIN, gain_name(place, label), entry)
        if gives_run_labels(core):
            # No gain in a run below takes this one's place.
            marks.mark(GAIN, gain_name(core.lineage, f" own {label}"), entry)


def _note_arrivals(marks: MarkWriter, entry: NodeEntry, parents: Sequence[NodeEntry]) -> None:
    core = entry.header.core
    own = qualify(core.partition, "")
    foreign = {label for label in labels_of(entry.header) if not label.startswith(own)}
    for parent in parents if foreign else ():
        if _is_carrier(parent, core.lineage) and gives_run_labels(parent.header.core):
            foreign -= labels_of(parent.header)
    for label in foreign:
        # A qualified label does not start with a space.
        if marks.marked(GAIN, name := gain_name(core.lineage, f" first {label}")) is None:
            marks.mark(GAIN, name, entry)


def _free(marks: MarkWriter, step: Header, left: set[str]) -> None:
    """The peer makes each end a parent of a clearing step, unless its parents were chosen."""
    core = step.core
    answered = left | {qualify(core.partition, label) for label in core.clears}
    for parent in filter(None, map(marks.find, step.parents)):
        if _is_carrier(parent, core.lineage) and labels_of(parent.header) <= answered:
            marks.unmark(END, _end(parent))
    remaining: list[NodeEntry] = []
    for end in _newest_ends(marks, core.lineage):
        remaining = _with(remaining, end)
    _store(marks, core.lineage, sources(marks, core.lineage), remaining)


def _with(held: Sequence[NodeEntry], new: NodeEntry) -> list[NodeEntry]:
    """Each source has a label that no newer one has, so there are no more of them than labels."""
    kept, covered = [new], labels_of(new.header)
    for one in held:
        if not (labels := labels_of(one.header)) <= covered:
            kept.append(one)
            covered |= labels
    return kept


def _store(
    marks: MarkWriter, lineage: str, old: Sequence[NodeEntry], new: Sequence[NodeEntry]
) -> None:
    for slot, entry in enumerate(new):
        marks.mark(SOURCE, f"{lineage} {slot}", entry)
    for slot in range(len(new), len(old)):
        marks.unmark(SOURCE, f"{lineage} {slot}")


def _is_carrier(entry: NodeEntry, lineage: str) -> bool:
    header = entry.header
    return entry.position >= 0 and header.core.lineage == lineage and bool(header.ancestry.labels)


def _is_among(entry: NodeEntry, others: Sequence[NodeEntry]) -> bool:
    return any(other.position == entry.position for other in others)


def _group(entry: NodeEntry) -> str:
    return f"{entry.header.core.lineage} {_digest(entry)}"


def _digest(entry: NodeEntry) -> str:
    return sha256("\n".join(entry.header.ancestry.labels).encode()).hexdigest()[:32]


def _end(entry: NodeEntry) -> str:
    return f"{_group(entry)} {entry.position:019}"


def track_labels(store: Store) -> None:
    """Once, for a store that was written before runs held their labels."""

    def fold(transaction: Transaction) -> None:
        for entry in _entries(transaction):
            header = entry.header
            if header.ancestry.labels or header.core.kind == kinds.OUTCOME:
                parents = [one for one in map(transaction.find, header.parents) if one]
                note_labels(transaction, entry, parents)
        transaction.meta.set(TRACKED, "yes")

    with store.reading() as tables:
        is_tracked = tables.meta.get(TRACKED)
    if not is_tracked:
        store.write(fold)


def _entries(transaction: Transaction) -> Iterator[NodeEntry]:
    for chunk in chunks(range(transaction.frontier.size)):
        yield from transaction.nodes.entries(chunk)
