"""Who wrote what, kept in a channel so that it is checkpointed with the graph's own state.

LangGraph never says which task triggered another. Each task leaves a note of the channels that it
wrote, and LangGraph hands a step's notes over in the order in which it numbers the `Send`s.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NotRequired, Self, TypedDict

from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import CheckpointTuple

CHANNEL = "__fednode_notes"

# Refs, each with the labels that it carries.
Sources = dict[str, list[str]]


class TaskNote(TypedDict):
    # What stands for the task: its outcome or, for the graph's input, whatever came before.
    sources: Sources
    follows: list[str]
    # The triggers that started the task, and those that it wrote.
    fired: list[str]
    triggers: list[str]
    state: list[str]
    sends: int
    # False for a `Command` given as input, which starts no step and so cancels no task.
    is_step: bool
    lineage: str
    # With `lineage`: the run had steps before this turn.
    has_past: NotRequired[bool]


class GraphNotes(TypedDict):
    triggers: dict[str, Sources]
    sends: list[Sources]
    # For each key of the state, a writer for each label that the value may carry.
    state: dict[str, dict[str, str]]
    # The results that nothing follows yet.
    ends: Sources
    # Edits by a `Command`, which the next step's tasks follow.
    edits: Sources
    # Where the present turn is recorded.
    lineage: str
    # What the turn's first tasks follow, or None if nothing in the run can have fed its input.
    # A turn that the first release began lacks it.
    before: NotRequired[list[str] | None]


def no_notes() -> GraphNotes:
    return GraphNotes(triggers={}, sends=[], state={}, ends={}, edits={}, lineage="", before=None)


def labels_of(sources: Sources) -> set[str]:
    return {label for labels in sources.values() for label in labels}


def with_labelled_state(notes: GraphNotes, parents: Sources, readable: Iterable[str]) -> Sources:
    """For a node that is kept apart: adds a writer for each label on the keys that it reads."""
    carried, parents = labels_of(parents), dict(parents)
    for key in readable:
        for label, writer in notes["state"].get(key, {}).items():
            if label not in carried:
                carried.add(label)
                parents[writer] = [*parents.get(writer, ()), label]
    return parents


def saved_notes(saved: CheckpointTuple | None) -> GraphNotes:
    """With those of the tasks that have ended since the checkpoint."""
    if saved is None:
        return no_notes()
    pending = [note for _, channel, note in saved.pending_writes or () if channel == CHANNEL]
    return _applied(saved.checkpoint["channel_values"].get(CHANNEL) or no_notes(), pending, ())


class NotesChannel(BaseChannel[GraphNotes, TaskNote, GraphNotes]):
    def __init__(self, lasting: Collection[str], notes: GraphNotes | None = None) -> None:
        """`lasting` triggers, of barriers and deferred nodes, outlive the step after theirs."""
        super().__init__(dict, CHANNEL)
        self._lasting = lasting
        self._notes = notes or no_notes()

    @property
    def ValueType(self) -> Any:
        return dict

    @property
    def UpdateType(self) -> Any:
        return dict

    def from_checkpoint(self, checkpoint: Any) -> Self:
        notes: Any = checkpoint if isinstance(checkpoint, dict) else None
        return type(self)(self._lasting, notes)

    def get(self) -> GraphNotes:
        return self._notes

    def update(self, values: Sequence[TaskNote]) -> bool:
        if values:
            self._notes = _applied(self._notes, values, self._lasting)
        return bool(values)


def _applied(old: GraphNotes, notes: Sequence[TaskNote], lasting: Collection[str]) -> GraphNotes:
    """Changes nothing in `old`, which a checkpointer may still be writing out."""
    is_step = any(note["is_step"] for note in notes)
    fired = {trigger for note in notes for trigger in note["fired"]}
    followed = {ref for note in notes for ref in note["follows"]}
    new = GraphNotes(
        triggers={
            trigger: dict(writers)
            for trigger, writers in old["triggers"].items()
            if not is_step or (trigger in lasting and trigger not in fired)
        },
        sends=[note["sources"] for note in notes for _ in range(note["sends"])],
        state=dict(old["state"]),
        ends={ref: labels for ref, labels in old["ends"].items() if ref not in followed},
        edits={} if is_step else dict(old["edits"]),
        lineage=next((note["lineage"] for note in notes if note["lineage"]), old["lineage"]),
    )
    if "before" in old:
        new["before"] = old["before"]
    for note in notes:
        if "has_past" in note:
            new["before"] = list(note["sources"]) if note["has_past"] else None
    if not is_step and not new["sends"]:
        new["sends"] = old["sends"]
    for note in notes:
        sources = note["sources"]
        new["ends"].update(sources)
        if not note["is_step"]:
            new["edits"].update(sources)
        for trigger in note["triggers"]:
            new["triggers"].setdefault(trigger, {}).update(sources)
        if writers := {label: ref for ref, labels in sources.items() for label in labels}:
            for key in note["state"]:
                new["state"][key] = new["state"].get(key, {}) | writers
    return new
