"""Finds in the log the turn at which a `RunState` paused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from fednode.errors import AlreadyRecorded, Ungovernable
from fednode.graph import kinds
from fednode.graph.names import delegated_lineage
from fednode.graph.node import Node
from fednode.sdk.client.client import in_run
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import RecordedRun
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.resume import FAILURES, MayRepeat, outcome_that_stands
from fednode.sdk.run.run import Run

_FIRST_READ = 16
# A model call that gave no answer has led to nothing.
_UNANSWERED = MayRepeat(if_unended=True, after=FAILURES)


class RequestedCall(NamedTuple):
    id: str
    name: str | None
    arguments: Any


class Turn(NamedTuple):
    answer: Node
    # The outcomes of the calls that have run, by the place of each call.
    ends: dict[int, tuple[str, ...]]
    # How many prompts have tried to follow it.
    tries: int
    history: RecordedRun
    # The hand-offs that lead to it, outermost first, each with the history of its lineage.
    hand_offs: list[tuple[Node, RecordedRun]]


def calls_in(output: Any) -> list[RequestedCall]:
    return [
        RequestedCall(item["call_id"], item.get("name"), item.get("arguments"))
        for item in (output if isinstance(output, list) else ())
        if isinstance(item, dict) and item.get("call_id")
    ]


def turn_of(run: Run, calls: Sequence[RequestedCall], first_input: Any) -> Turn:
    answer, found = _answer_and_after(run, calls, first_input)
    # The keys that name an answer are the same in no two lineages.
    nodes = {node.key or "": node for node in found}
    for tries in count():
        if (following := nodes.get(keys.prompt_after(answer, tries))) is None:
            break
        if outcome_that_stands(following, _UNANSWERED):
            raise AlreadyRecorded(
                f"this state was resumed before, and went on with {following.ref}",
                remedy="Resume the state of the latest pause.",
            )
    ends: dict[int, tuple[str, ...]] = {}
    for key, node in nodes.items():
        if node.outcome and (place := keys.place_in(answer, key)) is not None:
            ends[place] = (node.outcome["ref"],)
    orders = {_lineage_under(node): node for node in found if node.kind == kinds.DELEGATION}
    hand_offs: list[tuple[Node, RecordedRun]] = []
    lineage = answer.lineage
    while lineage != run.lineage:
        order = orders[lineage]
        if order.outcome:
            raise AlreadyRecorded(
                f"this state was resumed before, and its hand-off ended as {order.outcome['ref']}",
                remedy="Begin a new conversation.",
            )
        hand_offs.insert(0, (order, RecordedRun(run.client, lineage)))
        lineage = order.lineage
    return Turn(answer, ends, tries, RecordedRun(run.client, lineage), hand_offs)


def _lineage_under(order: Node) -> str:
    return delegated_lineage(order.partition, order.header.ref.id)


def _conversed(run: Run, nodes: list[Node]) -> Iterator[Node]:
    """A lineage's nodes, and those under its hand-offs, where a prompt follows its answer."""
    yield from nodes
    stems = {keys.prompts_after(node) for node in nodes if node.kind == kinds.OUTCOME}
    for order in nodes:
        if order.kind == kinds.DELEGATION and order.record["to"] == order.partition:
            under = in_run(run.client, _lineage_under(order))
            if any(keys.without_tries(node.key) in stems for node in under):
                yield from _conversed(run, under)


def _answer_and_after(
    run: Run, calls: Sequence[RequestedCall], first_input: Any
) -> tuple[Node, list[Node]]:
    """The latest answer that fits, and at least what has followed it.

    Some providers repeat call ids, so the input is compared too.
    """
    fitting: list[Node] = []
    tried, newest, is_whole = set(), _FIRST_READ, False
    while not is_whole:
        own = in_run(run.client, run.lineage, newest=newest)
        is_whole, newest = not own or own[0].seq == 0, 4 * newest
        found = sorted(_conversed(run, own), key=lambda node: node.index or 0)
        for prompt in reversed(found):
            if prompt.kind == kinds.PROMPT and prompt.outcome and prompt.ref not in tried:
                tried.add(prompt.ref)
                answer = run.client.get(prompt.outcome["ref"])
                if calls_in(answer.fields.get(RESULT_FIELD)) == calls:
                    items = run.client.get(prompt).fields.get("input")
                    if isinstance(items, list) and items[: len(first_input)] == first_input:
                        return answer, found
                    fitting.append(answer)
    if not fitting:
        raise Ungovernable(
            f"{run.lineage} has no model call that asked for what this state waits on",
            remedy="Resume a RunState in the lineage that began it.",
        )
    return max(fitting, key=lambda answer: answer.index or 0), found
