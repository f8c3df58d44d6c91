"""A step that had an erased value and was still running may repeat it in its result.

By then nothing is left to search for, so each field of that result counts as a copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fednode.errors import Damaged
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition.erasure.places import ValuePlace, entries_at, open_fields, places_of
from fednode.partition.query import held
from fednode.rpc.api_values import DAMAGED, FIELD, RUNNING
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables

_WITH_RESULT = (kinds.PROMPT, kinds.TOOL, kinds.DELEGATION)


def running_among(tables: Tables, places: Iterable[ValuePlace], size: int) -> list[ValuePlace]:
    """The steps with one of these fields and with no outcome in that much of the log."""
    holders = (one.holder for one in places if one.where == FIELD)
    own = sorted({one for one in holders if isinstance(one, int) and one >= 0})
    ended = tables.nodes.outcomes(own, size)
    return [
        ValuePlace(position, where=RUNNING)
        for position, header in entries_at(tables, (one for one in own if one not in ended))
        if header.core.kind in _WITH_RESULT
    ]


def since(tables: Tables, steps: Iterable[ValuePlace]) -> tuple[list[ValuePlace], list[ValuePlace]]:
    """Of steps that were running: those that still are, and the places of the others' results."""
    positions = sorted({one.holder for one in steps if isinstance(one.holder, int)})
    ended = tables.nodes.outcomes(positions, tables.nodes.size())
    unended = entries_at(tables, (one for one in positions if one not in ended))
    running = [ValuePlace(one.position, where=RUNNING) for one in unended if _may_run(tables, one)]
    return running, [place for one in ended.values() for place in _result(tables, one)]


def step_answered(header: Header) -> Ref | None:
    if header.core.kind == kinds.OUTCOME:
        return header.parents[0]
    return header.under if header.core.kind == kinds.REPLY else None


def _may_run(tables: Tables, step: NodeEntry) -> bool:
    """A queued step has been given to nobody until it is claimed."""
    return not step.header.core.queued or bool(tables.nodes.about(step.position, kinds.DISPATCH))


def _result(tables: Tables, outcome: NodeEntry) -> Iterator[ValuePlace]:
    header = outcome.header
    others = (held(tables, ref) for ref in header.parents[1:])
    replies = (one for one in others if step_answered(one.header) == header.parents[0])
    for entry in (outcome, *replies):
        try:
            for one in open_fields(tables.body(entry)):
                yield from places_of(tables, entry, one.name)
        except Damaged:
            yield ValuePlace(entry.position, where=DAMAGED)
