"""What each producer's attributes mean, from the TOML files in this folder.

Several producers may describe one span, so every file whose `when` holds has its say.
`docs/reference/trace-mapping.md` describes the keys.
"""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

# A source, and the values that it may have, in any case. One that ends in `*` is a prefix.
# `+` is any value that is not empty, zero or false.
Condition = dict[str, str | list[str]]
# A field, or `field.key`, and its sources in order of preference.
Sources = dict[str, list[str]]
Role = Literal["model", "tool", "agent", "retrieval", "part", "record", "other"]


class _Table(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    pass


class SpanRule(_Table, frozen=True):
    role: Role
    when: Condition = {}
    # Each has sources in braces. The first that can be filled names the step.
    name: list[str] = []
    # Sources that only spell a field again. They are dropped, or they would outlive its erasure.
    repeats: list[str] = []
    step: Sources = {}
    outcome: Sources = {}
    # Attributes of the request that the producer may set again when the span ends.
    overwritten: list[str] = []


class EventRule(_Table, frozen=True):
    """Turns a span event or a log record into attributes of its span."""

    names: list[str]
    # Of the span.
    when: Condition = {}
    # The event's attributes that the span gets, and under which names. `*` is all, unrenamed.
    lift: dict[str, str] = {}
    # The event is one item of the list in this attribute: a message, if it has a speaker.
    append_to: str = ""
    speaker: str = ""
    # The attribute that holds the message, where there is no body.
    body: str = ""
    # Keys of the message whose text may be a list of parts in JSON.
    packed: list[str] = []
    # The record belongs to the call that has the same value of this attribute.
    joins: str = ""


class PartRule(_Table, frozen=True):
    """Gives a part of a message the shape of the GenAI conventions."""

    type: str
    when: Condition
    # The key whose own keys move up into the part.
    lift: str = ""
    rename: dict[str, str] = {}


class Convention(_Table, frozen=True):
    # Lower goes first, so that a producer's own word outranks a general convention.
    order: int = 0
    when: list[Condition] = []
    request: list[str] = []
    failed: list[Condition] = []
    placeholders: list[Condition] = []
    # Attributes whose texts are always JSON, even those of a string or a number.
    encoded: list[str] = []
    # Attributes whose text may be a list of typed parts in JSON.
    packed: list[str] = []
    span: list[SpanRule] = []
    event: list[EventRule] = []
    step: Sources = {}
    outcome: Sources = {}
    # The rest hold whatever `when` says, since producers pass on each other's messages.
    part: list[PartRule] = []
    speakers: dict[str, str] = {}
    elided: list[str] = []
    wrappers: list[str] = []
    # For the key of an item in a flattened list, the key that it stands for.
    aliases: dict[str, str] = {}


@cache
def conventions() -> tuple[Convention, ...]:
    found = sorted(files(__package__).iterdir(), key=lambda file: file.name)
    read = [
        msgspec.toml.decode(file.read_bytes(), type=Convention)
        for file in found
        if file.name.endswith(".toml")
    ]
    return tuple(sorted(read, key=lambda convention: convention.order))
