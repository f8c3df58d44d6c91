"""All that an approver is shown of one refusal. Its cost does not grow with the run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from time import time_ns
from typing import NamedTuple

from fednode.admission.builtin.authority import declines
from fednode.admission.case import PREDICATE_FIELD
from fednode.errors import NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import (
    TYPES_FIELD,
    without_mark,
)
from fednode.graph.node import Node, TotalSum
from fednode.graph.times import to_datetime
from fednode.partition.auth.caller import APPROVER, OWNER
from fednode.report.approvals import NOTE_FIELD
from fednode.rpc.api_values import OwnApproval, RefusalState
from fednode.sdk.client.answers import denial_in, read_standing
from fednode.sdk.client.client import node_from, total_from
from fednode.v1 import node_pb2 as pb
from fednode.web.console.people import signed_in_person
from fednode.web.console.visit import PageVisit
from fednode.web.console.waiting import sentences
from fednode.web.console.waiting.shown_values import ShownValue, TextPiece, pieces_of, shown_value

MOST_NOTE_CHARS = 2000
# A rule asks for at most so many. Any before them have expired, or are for other rules.
_MOST_APPROVALS = 16
# Each part of a list or a record takes a line, and so as much room as this.
_PART_BYTES = 16
_TITLES = {TYPES_FIELD: "The classes of its arguments", PREDICATE_FIELD: "Its own condition"}


class CardRoom(NamedTuple):
    fields: int
    # In bytes. A value that finds no room left still shows how it starts.
    for_each: int
    for_all: int
    for_cut: int


IN_A_LIST = CardRoom(fields=24, for_each=2000, for_all=4000, for_cut=120)
ALONE = CardRoom(fields=4096, for_each=64_000, for_all=128_000, for_cut=40)


class ShownField(NamedTuple):
    name: str
    pieces: list[TextPiece]
    # For a field that fednode added.
    title: str
    value: ShownValue
    # The step's own page has room for it.
    fits_alone: bool


class ShownAnswer(NamedTuple):
    node: Node
    person: str
    note: ShownValue | None


@dataclass
class StepCard:
    visit: PageVisit
    refusal: Node
    room: CardRoom

    def __post_init__(self) -> None:
        self.standing = read_standing(self.visit.peer, self.refusal.ref, explain=True)
        self.step = self.refusal.header.judged
        self.is_whole = self.room == ALONE
        stored = without_mark(self.refusal.encoded_fields)
        self.fields = _shown_fields(stored, self.room)
        self.fields_left_out = len(stored) - len(self.fields)
        self.is_cut = bool(self.fields_left_out) or any(one.value.is_cut for one in self.fields)
        self.grounds = sentences.grounds_of(self.refusal, is_whole=self.is_whole)

    @property
    def totals(self) -> list[tuple[str, TotalSum | None]]:
        """Those that a failed rule read. None is not for this visitor."""
        told = {one.name: total_from(one) for one in self.standing.totals}
        return [(name, told.get(name)) for name in self.standing.totals_read]

    @property
    def counted_in(self) -> list[str]:
        """The totals that it adds to. Whether it would still fit would give away their sums."""
        return [one.total.name for one in self.step.decision.tallies]

    @cached_property
    def approvals(self) -> list[ShownAnswer]:
        newest = map(node_from, self.standing.approvals[-_MOST_APPROVALS:])
        return [_shown_answer(self.visit.peer.get(one)) for one in newest]

    def counts(self, approval: Node) -> bool:
        """Only an actor's newest can."""
        newest = {one.node.actor: one.node for one in self.approvals}
        return approval.actor in self.standing.approvers and newest[approval.actor] == approval

    @cached_property
    def denial(self) -> ShownAnswer | None:
        denial = denial_in(self.visit.peer, self.standing)
        return None if denial is None else _shown_answer(denial)

    @property
    def ended_by(self) -> Node:
        return node_from(self.standing.ended_by)

    @cached_property
    def refused_retry(self) -> Node | None:
        told = self.standing
        return node_from(told.refused_retry) if told.HasField("refused_retry") else None

    @cached_property
    def outcome(self) -> Node | None:
        return node_from(self.standing.outcome) if self.standing.HasField("outcome") else None

    @property
    def awaits_result(self) -> bool:
        if self.standing.state != RefusalState.USED:
            return False
        if self.outcome is None:
            return self.step.kind in (kinds.TOOL, kinds.PROMPT)
        return self.outcome.header.core.outcome.status == "retry"

    @cached_property
    def delegation(self) -> Node | None:
        """That it acts under."""
        with suppress(NotFound):
            return self.visit.peer.get(self.refusal.under) if self.refusal.under else None
        return None

    @property
    def lapses(self) -> datetime | None:
        """When that delegation ends."""
        end = self.delegation.header.core.delegation.expires if self.delegation else 0
        return to_datetime(end) if end and not declines(self.step) else None

    @cached_property
    def has_lapsed(self) -> bool:
        return self.lapses is not None and self.lapses < to_datetime(time_ns() // 1000)

    @property
    def is_open(self) -> bool:
        return self.standing.state in (RefusalState.WAITING, RefusalState.APPROVED)

    @property
    def is_for_visitor(self) -> bool:
        return self.visit.caller.scope in (APPROVER, OWNER)

    @property
    def takes_approval(self) -> bool:
        return self.standing.own_approval == OwnApproval.COUNTS and not self.has_lapsed

    # For the template.
    date = staticmethod(to_datetime)
    length_of = staticmethod(sentences.length_of)
    who_may = staticmethod(sentences.who_may)
    pieces_of = staticmethod(pieces_of)


def _shown_fields(stored: list[pb.Field], room: CardRoom) -> list[ShownField]:
    whole, alone = _fitting(stored, room), _fitting(stored, ALONE)
    return [
        ShownField(
            one.name,
            pieces_of(one.name),
            _TITLES.get(one.name, ""),
            shown_value(one, room.for_each if one.name in whole else room.for_cut),
            one.name in alone,
        )
        for one in sorted(stored, key=lambda one: one.name in _TITLES)[: room.fields]
    ]


def _fitting(stored: list[pb.Field], room: CardRoom) -> set[str]:
    """The shortest get their room first, so that padding cannot crowd out an amount."""
    sizes = sorted((len(f.value) + _PART_BYTES * f.value.count(b","), f.name) for f in stored)
    used = accumulate(size for size, _ in sizes)
    return {
        name
        for (size, name), so_far in zip(sizes, used, strict=True)
        if size <= room.for_each and so_far <= room.for_all
    }


def _shown_answer(node: Node) -> ShownAnswer:
    note = next((one for one in node.encoded_fields if one.name == NOTE_FIELD), None)
    return ShownAnswer(
        node,
        signed_in_person(node),
        note and shown_value(note, 6 * MOST_NOTE_CHARS + 2),
    )
