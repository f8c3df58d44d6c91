"""Compares a step's fields with recorded ones, which may differ and be of the same call."""

from __future__ import annotations

import json
from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from typing import Any

from fednode.graph.fields.argument_types import RECEIVER, STDLIB, Mark, passes_for_json
from fednode.graph.fields.json_forms import UNBOUND_PREFIX, Former, Hidden, read_number, to_text
from fednode.graph.fields.values import JSON, TYPES_FIELD, UNBOUND
from fednode.sdk.client.endpoint import Endpoint
from fednode.sdk.client.secret_fields import with_digests
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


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
        theirs = {one.name: one for one in recorded}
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
    for one in fields:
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
