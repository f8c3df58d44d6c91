"""What was done inside a task's earlier attempts, perhaps by another process.

Inner steps follow the first attempt, and the rest of the thread follows an attempt's outcome. A
crash leaves no outcome, so later work may follow the inner steps too. Keys tell the two apart, but
for a step with a key of its own, and for a later graph, which looks like a subgraph. Only a few of
those are read. For the rest, the task takes every label that its run has gained since it began.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.names import qualify
from fednode.graph.node import Node
from fednode.graph.proposal import held_labels
from fednode.graph.refs import Ref
from fednode.integrations.langgraph.recording.notes import Sources, labels_of
from fednode.sdk.client.client import Client, as_needed, ask
from fednode.sdk.client.governance import MOST_TRACED
from fednode.sdk.run import keys
from fednode.sdk.run.cursor import Ends


class Feed(NamedTuple):
    """What a node takes, so that it has each label of some work."""

    parents: Sources
    labels: Sequence[str] = ()


class EarlierWork(NamedTuple):
    first: Node
    nodes: list[Node]
    # Perhaps a later step's, which has not cleaned this task's result, and so must hide no label.
    doubtful_clears: Collection[str]
    # If some of the work may be unread, these have every label that it can have.
    stand_ins: list[Node]

    def joined_to(self, ends: Ends) -> Feed:
        for node in self.nodes:
            ends.add(node, hides_parents=node.ref not in self.doubtful_clears)
        parents = ends.now()
        own, carried = qualify(self.first.partition, ""), labels_of(parents)
        is_elsewhere = partial(_is_in_other_zone, self.first)
        # A parent from another zone would leave the task between zones. So it is cited last, and
        # only for another partition's label, which cannot be declared.
        for node in sorted(self.stand_ins, key=is_elsewhere):
            lacking = set(node.envelope.labels) - carried
            if is_elsewhere(node):
                lacking = {label for label in lacking if not label.startswith(own)}
            if lacking:
                parents[node.ref] = list(node.envelope.labels)
                carried.update(node.envelope.labels)
        left = {label for node in self.stand_ins for label in node.envelope.labels} - carried
        return Feed(parents, held_labels(one[len(own) :] for one in left if one.startswith(own)))


def earlier_work(
    client: Client, attempts: Sequence[Node], task_id: str, met: Collection[str], tasks_called: int
) -> EarlierWork:
    """`met` is what this attempt has done. The tasks that it has called may have run earlier."""
    first = attempts[0]
    stops = [one.outcome["ref"] for one in attempts if one.outcome]

    def is_inner(node: Node) -> bool:
        return node.ref in met or keys.is_in_task(node.key, first, task_id)

    work, stand_ins = None, []
    if len(stops) < len(attempts) and _has_more_below(client, first, MOST_TRACED):
        trace = _Trace(client, first, stops, is_inner, MOST_TRACED + tasks_called)
        if _has_more_below(client, first, MOST_TRACED + trace.inside):
            work, stand_ins = trace.nodes, [first, *_gains(client, first)]
    if work is None:
        work = _whole(client, attempts, stops)
    clears = [node for node in work if node.header.core.clears and not is_inner(node)]
    spans = _spans(client, attempts) if clears else []
    doubtful = {node.ref for node in clears if not any(node.index in span for span in spans)}
    return EarlierWork(first, work, doubtful, stand_ins)


def _has_more_below(client: Client, first: Node, most: int) -> bool:
    return len(ask(client, descendants_of=first.ref, limit=most + 1, headers_only=True)) > most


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


class _Trace:
    """All that is certainly inside a task, and the nearest of what may be."""

    def __init__(
        self,
        client: Client,
        first: Node,
        stops: Collection[str],
        is_inner: Callable[[Node], bool],
        most_in_tasks: int,
    ) -> None:
        self.nodes: list[Node] = []
        # How many of them are inside it, or in what looks like its tasks.
        self.inside = 0
        self._client, self._is_inner, self._seen = client, is_inner, set(stops)
        self._near, self._doubtful = deque([first]), deque[Node]()
        self._left_in_tasks, self._left_in_doubt = most_in_tasks, MOST_TRACED
        while self._near or (self._doubtful and self._left_in_doubt > 0):
            is_near = bool(self._near)
            parent = (self._near or self._doubtful).popleft()
            where = {"lineage": first.lineage, "children_of": parent.ref}
            for node in as_needed(client, headers_only=True, **where):
                if node.ref not in self._seen and not self._take(node, is_near):
                    break

    def _take(self, node: Node, follows_near: bool) -> bool:
        """False once it has no room for such a node."""
        if self._is_inner(node) or (follows_near and node.kind == kinds.OUTCOME):
            return self._add(node, self._near)
        is_in_a_task = node.kind not in kinds.STEPS or keys.is_of_a_task(node.key)
        if follows_near and is_in_a_task and self._left_in_tasks > 0:
            self._left_in_tasks -= 1
            if node.outcome and node.outcome["status"] == "ok":
                # That outcome follows all that was done inside it.
                self._add(node, None)
                node = self._client.get(node.outcome["ref"])
            return node.ref in self._seen or self._add(node, self._near)
        self._left_in_doubt -= 1
        return self._left_in_doubt >= 0 and self._add(node, self._doubtful)

    def _add(self, node: Node, to_follow: deque[Node] | None) -> bool:
        self._seen.add(node.ref)
        self.nodes.append(node)
        self.inside += to_follow is not self._doubtful
        if to_follow is not None:
            to_follow.append(node)
        return True


def _gains(client: Client, first: Node) -> list[Node]:
    """Between them they have each label that a node below the first attempt has gained."""
    gains = ask(client, lineage=first.lineage, after=first.ref, label_gains=True, headers_only=True)
    # A parent in another partition is in no zone of ours, and may bring the label instead.
    above = {ref for node in gains if _is_in_other_zone(first, node) for ref in node.parents}
    theirs = (ref for ref in sorted(above) if Ref.parse(ref).partition != first.partition)
    return [*gains, *map(client.get, theirs)]


def _is_in_other_zone(first: Node, node: Node) -> bool:
    return node.partition == first.partition and node.zone != first.zone
