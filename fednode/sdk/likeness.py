"""Compares a step's fields with recorded ones, which may differ and be of the same call."""

from __future__ import annotations

import json
from collections.abc import Iterable
from decimal import Decimal
from enum import IntEnum
from functools import cached_property
from typing import Any

from fednode.graph.classes import RECEIVER, STDLIB, Mark, passes_for_json
from fednode.graph.forms import UNBOUND_PREFIX, Former, Hidden, read_number, to_text
from fednode.graph.values import BYTES, TYPES_FIELD
from fednode.sdk.endpoint import Endpoint
from fednode.sdk.secret_fields import with_digests
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

# What the first release recorded for a `SecretStr`.
_MASK = "**********"


class Likeness(IntEnum):
    OTHER = 0
    # The same call, but its `self` has changed, or a checkpoint has rebuilt an argument, or the
    # record left a secret out. The recorded result is its result, and the approval is not its own.
    ALIKE = 1
    # As far as the record can say. The first release kept no classes, and some secrets in clear.
    SAME = 2


class Given:
    def __init__(self, endpoint: Endpoint, proposal: api.Proposal, *, by_schema: bool) -> None:
        """`by_schema` says that a tool's schema made the arguments from a model's JSON."""
        self._endpoint = endpoint
        self._proposal = proposal
        self._by_schema = by_schema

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
        found = [self._of_types(_types_in(theirs.values()))]
        for ours in self._proposal.fields:
            if ours.name == TYPES_FIELD:
                continue
            keyed, other = self._keyed[ours.name], theirs[ours.name]
            if (keyed.encoding, keyed.value) == (other.encoding, other.value):
                continue
            if TYPES_FIELD in theirs or BYTES in (ours.encoding, other.encoding):
                return Likeness.OTHER
            found.append(self._of_first_release(_parsed(ours), _parsed(other)))
        return min(found)

    def _of_types(self, theirs: dict[str, list[Mark]]) -> Likeness:
        ours = _types_in(self._keyed.values())
        if ours == theirs:
            return Likeness.SAME
        marks = (mark for name in ours.keys() - {RECEIVER} for mark in ours[name])
        if not theirs and (self._by_schema or all(map(passes_for_json, marks))):
            return Likeness.SAME
        return Likeness.ALIKE if _classes(ours) <= _classes(theirs) else Likeness.OTHER

    def _of_first_release(self, ours: Any, theirs: Any) -> Likeness:
        if _is_secret(ours):
            if to_text(Former(loose=True).form(Hidden(theirs))[0]) == to_text(ours):
                return Likeness.SAME
            return Likeness.ALIKE if theirs == _MASK else Likeness.OTHER
        if isinstance(ours, dict) and isinstance(theirs, dict):
            # It left a model's excluded fields out.
            left_out = [ours[key] for key in ours if key not in theirs]
            if [key for key in ours if key in theirs] != list(theirs) or not all(
                _is_secret(one) or (one is None and self._by_schema) for one in left_out
            ):
                return Likeness.OTHER
            found = [self._of_first_release(ours[key], theirs[key]) for key in theirs]
            return min([*found, Likeness.ALIKE if left_out else Likeness.SAME])
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
            return min(map(self._of_first_release, ours, theirs), default=Likeness.SAME)
        if isinstance(ours, Decimal) and isinstance(theirs, str) and self._by_schema:
            ours = str(ours)
        return Likeness.SAME if to_text(ours) == to_text(theirs) else Likeness.OTHER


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


def _is_secret(form: object) -> bool:
    return isinstance(form, str) and form.startswith(UNBOUND_PREFIX)
