"""What was done inside a task's earlier attempts, perhaps by another process.

Inner steps follow the first attempt, and the rest of the thread follows an attempt's outcome. A
crash leaves no outcome, so later work may follow the inner steps too. Keys tell the two apart, but
for a step with a key of its own. Only a few of those are read, and the run's gains of labels stand
in for the rest.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.sdk.client.client import Client, ask
from fednode.sdk.client.governance import MOST_TRACED
from fednode.sdk.run import keys


def earlier_work(
    client: Client, attempts: Sequence[Node], task_id: str, met: Collection[str]
) -> list[Node]:
    """Between them they have each label of that work. `met` is what this attempt has done."""
    first = attempts[0]
    stops = [one.outcome["ref"] for one in attempts if one.outcome]
    if len(stops) == len(attempts):
        return _whole(client, attempts, stops)

    def is_inner(node: Node) -> bool:
        return node.ref in met or keys.is_in_task(node.key, first, task_id)

    work = None
    below = ask(client, descendants_of=first.ref, limit=MOST_TRACED + 1, headers_only=True)
    if len(below) > MOST_TRACED:
        traced = list(_traced(client, first, stops, is_inner))
        gains = _gains(client, first, traced)
        # As a parent, one from another zone could move the task there.
        if all(gain.zone == first.zone for gain in gains):
            work = traced + gains
    # A later step's clear has not cleaned this task's result, so it must hide no label.
    return [
        node
        for node in work or _whole(client, attempts, stops)
        if not node.header.core.clears or is_inner(node)
    ]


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
