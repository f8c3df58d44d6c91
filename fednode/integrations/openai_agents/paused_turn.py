"""Finds in the log the turn at which a `RunState` paused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from fednode.errors import AlreadyRecorded, InvalidInput, NotFound, Ungovernable
from fednode.graph import kinds
from fednode.graph.names import delegated_lineage
from fednode.graph.node import Node
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import RecordedRun
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.resume import FAILURES, MayRepeat, outcome_that_stands
from fednode.sdk.run.run import Run

_FIRST_READ = 16
# How many nodes are read in all, for a state that does not name its answer.
_MOST_SEARCHED = 2000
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


def turn_of(
    run: Run, calls: Sequence[RequestedCall], first_input: Any, ref: str | None = None
) -> Turn:
    """`ref` is the answer that the state names. One that names none is searched for."""
    client = run.client
    answer = _named_answer(run, calls, ref) if ref else _latest_answer(run, calls, first_input)
    orders = _orders_above(run, answer)
    following = in_run(client, answer.lineage, children_of=answer.ref)
    ends: dict[int, tuple[str, ...]] = {}
    for node in following:
        if node.outcome and (place := keys.place_in(answer, node.key or "")) is not None:
            ends[place] = (node.outcome["ref"],)
    lineages = [answer.lineage, *_handed_off_to(client, answer, following)]
    for tries in count():
        key = keys.prompt_after(answer, tries)
        prompt = next((one for where in lineages for one in in_run(client, where, key=key)), None)
        if prompt is None:
            break
        if outcome_that_stands(prompt, _UNANSWERED):
            raise AlreadyRecorded(
                f"this state was resumed before, and went on with {prompt.ref}",
                remedy="Resume the state of the latest pause.",
            )
    for order in reversed(orders):
        if order.outcome:
            raise AlreadyRecorded(
                f"this state was resumed before, and its hand-off ended as {order.outcome['ref']}",
                remedy="Begin a new conversation.",
            )
    hand_offs = [(order, RecordedRun(client, _lineage_under(order))) for order in orders]
    return Turn(answer, ends, tries, RecordedRun(client, run.lineage), hand_offs)


def _not_on_record(run: Run) -> Ungovernable:
    return Ungovernable(
        f"{run.lineage} has no model call that asked for what this state waits on",
        remedy="Resume a RunState in the lineage that began it.",
    )


def _read(run: Run, ref: str) -> Node:
    try:
        return run.client.get(ref)
    except (InvalidInput, NotFound):
        raise _not_on_record(run) from None


def _named_answer(run: Run, calls: Sequence[RequestedCall], ref: str) -> Node:
    answer = _read(run, ref)
    is_answer = answer.header.core.outcome.step_kind == kinds.PROMPT
    if not is_answer or calls_in(answer.fields.get(RESULT_FIELD)) != calls:
        raise _not_on_record(run)
    return answer


def _orders_above(run: Run, answer: Node) -> list[Node]:
    """The hand-offs from the run to the answer, outermost first."""
    orders, node = [], answer
    while node.lineage != run.lineage:
        order = node.header.under and _read(run, str(node.header.under))
        if not order or not _is_hand_off(order) or _lineage_under(order) != node.lineage:
            raise _not_on_record(run)
        orders.append(node := order)
    return orders[::-1]


def _handed_off_to(client: Client, answer: Node, following: list[Node]) -> list[str]:
    """The lineages in which the next prompt lies, if the answer also asked for a hand-off."""
    run, near = answer.lineage, list(following)
    for step in following:
        if step.outcome and step.kind == kinds.TOOL:
            near += in_run(client, run, children_of=step.outcome["ref"])
    # One that was approved after an earlier turn has that turn's parents.
    last = following[-1] if following else answer
    near += in_run(client, run, kind=kinds.DELEGATION, after=last.ref, limit=_FIRST_READ)
    return list(dict.fromkeys(_lineage_under(node) for node in near if _is_hand_off(node)))


def _is_hand_off(node: Node) -> bool:
    return node.kind == kinds.DELEGATION and node.record["to"] == node.partition


def _lineage_under(order: Node) -> str:
    return delegated_lineage(order.partition, order.header.ref.id)


class _Search:
    """Reads a run and its hand-offs, and raises rather than guess from a part of them."""

    def __init__(self, run: Run) -> None:
        self._run, self._left = run, _MOST_SEARCHED

    def newest(self, lineage: str, most: int) -> list[Node]:
        nodes = in_run(self._run.client, lineage, newest=min(most, self._left + 1))
        self._left -= len(nodes)
        if self._left < 0:
            raise Ungovernable(
                "this state does not name the model call at which it paused, "
                f"and {self._run.lineage} is too long to search for it",
                remedy="Save a RunState with `to_string` or `to_json`, and keep all its keys. "
                "Or begin a new conversation.",
            )
        return nodes

    def conversed(self, nodes: list[Node]) -> Iterator[Node]:
        """A lineage's nodes, and those under its hand-offs, where a prompt follows its answer."""
        yield from nodes
        stems = {keys.prompts_after(node) for node in nodes if node.kind == kinds.OUTCOME}
        for order in filter(_is_hand_off, nodes):
            under = self.newest(_lineage_under(order), self._left + 1)
            if any(keys.without_tries(node.key) in stems for node in under):
                yield from self.conversed(under)


def _latest_answer(run: Run, calls: Sequence[RequestedCall], first_input: Any) -> Node:
    """Some providers repeat call ids, so the input is compared too."""
    fitting: list[Node] = []
    tried, newest, is_whole = set(), _FIRST_READ, False
    search = _Search(run)
    while not is_whole:
        own = search.newest(run.lineage, newest)
        is_whole, newest = not own or own[0].seq == 0, 4 * newest
        found = sorted(search.conversed(own), key=lambda node: node.index or 0)
        for prompt in reversed(found):
            if prompt.kind == kinds.PROMPT and prompt.outcome and prompt.ref not in tried:
                tried.add(prompt.ref)
                answer = run.client.get(prompt.outcome["ref"])
                if calls_in(answer.fields.get(RESULT_FIELD)) == calls:
                    items = run.client.get(prompt).fields.get("input")
                    if isinstance(items, list) and items[: len(first_input)] == first_input:
                        return answer
                    fitting.append(answer)
    if not fitting:
        raise _not_on_record(run)
    return max(fitting, key=lambda answer: answer.index or 0)
