"""What was done inside a task's earlier attempts, perhaps by another process.

Inner steps follow the first attempt, and the rest of the thread follows an attempt's outcome. A
crash leaves no outcome, so later work may follow the inner steps too. Keys tell the two apart, but
for a step with a key of its own. Only a few of those are read, and the run's gains of labels stand
in for the rest.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.sdk.client.client import Client, ask
from fednode.sdk.client.governance import MOST_TRACED
from fednode.sdk.run import keys
from fednode.sdk.run.cursor import Ends


class EarlierWork(NamedTuple):
    nodes: list[Node]
    # Perhaps a later step's, which has not cleaned this task's result, and so must hide no label.
    doubtful_clears: Collection[str]

    def add_to(self, ends: Ends) -> None:
        for node in self.nodes:
            ends.add(node, hides_parents=node.ref not in self.doubtful_clears)


def earlier_work(
    client: Client, attempts: Sequence[Node], task_id: str, met: Collection[str]
) -> EarlierWork:
    """Between them its nodes have each label of that work. `met` is what this attempt has done."""
    first = attempts[0]
    stops = [one.outcome["ref"] for one in attempts if one.outcome]

    def is_inner(node: Node) -> bool:
        return node.ref in met or keys.is_in_task(node.key, first, task_id)

    work = None
    if len(stops) < len(attempts) and _has_many_below(client, first):
        traced = list(_traced(client, first, stops, is_inner))
        gains = _gains(client, first, traced)
        # An inner clear may hide the newest gain, though a far step still has that label.
        has_cleared = any(node.header.core.clears and is_inner(node) for node in traced)
        # As a parent, one from another zone could move the task there.
        if not has_cleared and all(gain.zone == first.zone for gain in gains):
            work = traced + gains
    work = work or _whole(client, attempts, stops)
    clears = [node for node in work if node.header.core.clears and not is_inner(node)]
    spans = _spans(client, attempts) if clears else []
    doubtful = {node.ref for node in clears if not any(node.index in span for span in spans)}
    return EarlierWork(work, doubtful)


def _has_many_below(client: Client, first: Node) -> bool:
    below = ask(client, descendants_of=first.ref, limit=MOST_TRACED + 1, headers_only=True)
    return len(below) > MOST_TRACED


def _spans(client: Client, attempts: Sequence[Node]) -> list[range]:
    """Where in the log each attempt that has ended was running."""
    ended = ((one, client.get(one.outcome["ref"])) for one in attempts if one.outcome)
    return [range(step.index or 0, outcome.index or 0) for step, outcome in ended]


def _whole(client: Client, attempts: Sequence[Node], stops: list[str]) -> list[Node]:
    first, own = attempts[0], {one.ref for one in attempts}
    below = ask(
        client, lineage=first.lineage, descendants_of=first.ref, not_past=stops, headers_only=True
    )
    return [node for node in below if node.kind != kinds.OUTCOME or node.parents[0] not in own]


def _traced(
    client: Client, first: Node, stops: Collection[str], is_inner: Callable[[Node], bool]
) -> Iterator[Node]:
    """All that is certainly inside it, and the nearest of what may be."""
    inner, doubtful = deque([first]), deque[Node]()
    seen, left = set(stops), MOST_TRACED
    while inner or (doubtful and left):
        is_certain = bool(inner)
        parent = (inner or doubtful).popleft()
        left -= not is_certain
        for node in ask(client, lineage=first.lineage, children_of=parent.ref, headers_only=True):
            if node.ref not in seen:
                seen.add(node.ref)
                goes_with_parent = node.kind not in kinds.STEPS or keys.is_of_a_task(node.key)
                is_inside = is_inner(node) or (is_certain and goes_with_parent)
                (inner if is_inside else doubtful).append(node)
                yield node


def _gains(client: Client, first: Node, work: list[Node]) -> list[Node]:
    """Those since the first attempt that have a label which the work lacks."""
    carriers = (node for node in (first, *work) if node.kind not in (kinds.REFUSAL, kinds.APPROVAL))
    labels = {label for node in carriers for label in node.envelope.labels}
    gains = []
    for node in ask(
        client, lineage=first.lineage, label_gains=True, after=first.ref, headers_only=True
    ):
        if not labels.issuperset(node.envelope.labels):
            labels.update(node.envelope.labels)
            gains.append(node)
    return gains
