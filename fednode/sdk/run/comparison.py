"""Compares a second run's steps with those on record: their places, and then their fields.

Fields may differ and still be of the same call. Any other difference is a divergence.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any

from fednode.errors import KeyConflict, NotFound
from fednode.graph import kinds
from fednode.graph.fields.argument_types import RECEIVER, STDLIB, Mark, passes_for_json
from fednode.graph.fields.json_forms import UNBOUND_PREFIX, Former, Hidden, read_number, to_text
from fednode.graph.fields.values import JSON, TYPES_FIELD, UNBOUND, without_mark
from fednode.graph.node import Diverged, Node
from fednode.graph.proposal import Proposal
from fednode.sdk.client.client import Client, as_needed, in_run
from fednode.sdk.client.endpoint import Endpoint
from fednode.sdk.client.secret_fields import with_digests
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_MOST_COMPARED = 16


class Differs(Exception):
    """The program's step is not the one on record."""

    def __init__(self, recorded: Node, how: str) -> None:
        super().__init__(how)
        self.recorded = recorded


class RecordedRun:
    """The run as it stood when this was made. Each question reads only its own few nodes."""

    def __init__(self, client: Client, lineage: str) -> None:
        self._client, self._lineage = client, lineage
        ends = in_run(client, lineage, run_ends=True)
        self._size = (ends[-1].index or 0) + 1 if ends else 0
        # Where new work joins on.
        self.last = [node.ref for node in ends if node.kind in kinds.WORK][-1:]

    def keyed(self, key: str) -> Node | None:
        found = in_run(self._client, self._lineage, at=self._size, key=key) if self._size else []
        return found[0] if found else None

    def next_after(self, parents: list[str], met: set[str], key: str) -> Node | None:
        """The step that is on record where the one with that key would go.

        Steps with keys of their own are left out: they may run in any order. So are a task's own
        tasks and calls, which do not move its run's cursor.
        """
        # A parent that is newer than this history has no child in it.
        with suppress(NotFound):
            for node in self._children(parents[0]) if parents and self._size else ():
                if (
                    node.header.judged.kind in kinds.STEPS
                    and keys.is_counted(node.key)
                    and node.ref not in met
                    and not (keys.is_of_a_task(key) and keys.is_by_langgraph(node.key))
                    and self._was_proposed_with(node, set(parents))
                ):
                    return node
        return None

    def _was_proposed_with(self, node: Node, given: set[str]) -> bool:
        """The peer may have added the last few of its parents, for their labels."""
        first, added = node.parents[: len(given)], node.parents[len(given) :]
        return set(first) == given and (
            not added or (len(given) <= _MOST_COMPARED and all(map(self._has_labels, added)))
        )

    def _has_labels(self, ref: str) -> bool:
        if ref.startswith(f"{self._client.partition}@"):
            with suppress(NotFound):
                node = self._client.get(ref)
                return node.lineage == self._lineage and bool(node.envelope.labels)
        return False

    def _children(self, parent: str) -> Iterator[Node]:
        return as_needed(
            self._client,
            lineage=self._lineage,
            one_run=True,
            headers_only=True,
            at=self._size,
            children_of=parent,
        )


def record_divergence(client: Client, differs: Differs, name: str, actor: str | None) -> Diverged:
    """Once for each recorded step and each name that differs from it, however often it is run."""
    recorded = differs.recorded
    key = keys.divergence(recorded, name)
    how = {"how": str(differs)}
    with suppress(KeyConflict):
        client.commit(
            Proposal(kinds.DIVERGENCE, recorded.lineage, name, [recorded], how, key, actor)
        )
    return Diverged(next(client.query(recorded.lineage, key=key)), recorded, str(differs))


def begins_with_counted_step(client: Client, step: Node) -> bool:
    """Whether a first step inside it is on record under a key that the SDK made."""
    children = as_needed(
        client, lineage=step.lineage, one_run=True, headers_only=True, children_of=step.ref
    )
    return any(
        one.header.judged.kind in kinds.STEPS and keys.is_inside(one.key) for one in children
    )


class Likeness(IntEnum):
    OTHER = 0
    # The same call, but its `self` has changed, or a checkpoint has rebuilt an argument. The
    # recorded result is its result, but the approval is not its own.
    ALIKE = 1
    # As far as the record can say. The first release kept no classes, and some secrets in clear.
    SAME = 2


class GivenFields:
    def __init__(self, endpoint: Endpoint, proposal: api.Proposal) -> None:
        self._endpoint = endpoint
        self._proposal = proposal

    @cached_property
    def has_receiver(self) -> bool:
        return RECEIVER in _types_in(self._proposal.fields)

    @cached_property
    def _keyed(self) -> dict[str, pb.Field]:
        return {one.name: one for one in with_digests(self._endpoint, self._proposal).fields}

    def likeness(self, recorded: Iterable[pb.Field]) -> Likeness:
        theirs = {one.name: one for one in without_mark(recorded)}
        if theirs.keys() - {TYPES_FIELD} != self._keyed.keys() - {TYPES_FIELD}:
            return Likeness.OTHER
        if any(one.commitment for one in theirs.values()):
            return Likeness.OTHER
        for ours in self._proposal.fields:
            if ours.name == TYPES_FIELD:
                continue
            keyed, other = self._keyed[ours.name], theirs[ours.name]
            if (keyed.encoding, keyed.value) == (other.encoding, other.value):
                continue
            may_be_in_clear = ours.encoding == UNBOUND and other.encoding == JSON
            if TYPES_FIELD in theirs or not may_be_in_clear:
                return Likeness.OTHER
            if not _is_in_clear(_parsed(ours), _parsed(other)):
                return Likeness.OTHER
        return self._of_types(_types_in(theirs.values()))

    def _of_types(self, theirs: dict[str, list[Mark]]) -> Likeness:
        ours = _types_in(self._keyed.values())
        if ours == theirs:
            return Likeness.SAME
        marks = (mark for name in ours.keys() - {RECEIVER} for mark in ours[name])
        if not theirs and all(map(passes_for_json, marks)):
            return Likeness.SAME
        return Likeness.ALIKE if _classes(ours) <= _classes(theirs) else Likeness.OTHER


def with_fields(proposal: api.Proposal, fields: Iterable[pb.Field]) -> api.Proposal:
    other = api.Proposal()
    other.CopyFrom(proposal)
    other.ClearField("fields")
    for one in without_mark(fields):
        other.fields.add(name=one.name, encoding=one.encoding, value=one.value)
    return other


def drop_receiver_state(proposal: api.Proposal) -> None:
    if RECEIVER in (types := _types_in(proposal.fields)):
        types[RECEIVER] = [{"class": mark["class"]} for mark in types[RECEIVER]]
        field = next(one for one in proposal.fields if one.name == TYPES_FIELD)
        field.CopyFrom(pb.Field(name=TYPES_FIELD, value=json.dumps(types).encode()))


def _types_in(fields: Iterable[pb.Field]) -> dict[str, list[Mark]]:
    return next((json.loads(one.value) for one in fields if one.name == TYPES_FIELD), {})


def _classes(types: dict[str, list[Mark]]) -> set[tuple[str, str | None, str]]:
    """Without the standard library's, which a checkpoint or a resumed result may exchange."""
    return {
        (name, mark.get("at"), mark["class"])
        for name, marks in types.items()
        for mark in marks
        if "class" in mark and STDLIB not in mark
    }


def _parsed(field: pb.Field) -> Any:
    return json.loads(field.value, parse_float=read_number)


def _is_in_clear(ours: Any, theirs: Any) -> bool:
    """The forms are equal, but that `theirs` has each secret itself."""
    if isinstance(ours, str) and ours.startswith(UNBOUND_PREFIX):
        theirs = Former(loose=True).form(Hidden(theirs))[0]
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        return list(ours) == list(theirs) and all(map(_is_in_clear, ours.values(), theirs.values()))
    elif isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_in_clear, ours, theirs))
    return to_text(ours) == to_text(theirs)
