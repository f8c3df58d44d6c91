"""A hand-off that is not yet answered.

The peer holds labels within a lineage. A delegation takes them down and its reply brings them
back, but in between both sides may take steps. So a label that one side gains is put on record
in the other, where it holds for any process.
"""

from __future__ import annotations

import threading
from contextvars import Context
from dataclasses import replace
from functools import partial

from fednode.errors import Ungovernable
from fednode.graph import kinds
from fednode.graph.envelope import gives_run_labels
from fednode.graph.names import delegated_lineage, is_under, qualify
from fednode.graph.node import Node, Refused
from fednode.graph.proposal import Proposal
from fednode.graph.refs import Ref
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.client.endpoint import Remote
from fednode.sdk.run import keys
from fednode.sdk.run.cursor import Position
from fednode.sdk.run.job import Job
from fednode.sdk.run.outcomes import outcome_for
from fednode.sdk.run.run import Run

CARRY = "carry-labels"
# Past so many new nodes, as after a long pause, the peer's marks say what labels there were.
_MOST_READ = 16


def delegate_for(client: Client, agent: str) -> str:
    """A token has one actor, who then acts for each agent."""
    endpoint = client.endpoint
    if not isinstance(endpoint, Remote):
        return agent
    all_delegated = delegated_lineage(client.partition, bytes(32)).rpartition("/")[0]
    if endpoint.lineage and not is_under(all_delegated, endpoint.lineage):
        # Before the delegation, which nobody could answer.
        raise Ungovernable(
            f"this token is for {endpoint.lineage}, and the steps of {agent!r} would go in a "
            f"lineage under {all_delegated}",
            remedy="Use a token with no --lineage, or call that agent with `as_tool`.",
        )
    return endpoint.actor or agent


class HandOff:
    def __init__(self, delegator: Run, order: Node, at: Position) -> None:
        self.delegator, self.order = delegator, order
        # Where the delegator stands until the reply.
        self.at = at
        to = order.record["actor"]
        self.job = Context().run(Job, delegator.client, Ref.parse(order.ref), to, None, "raise")
        self._above, self._below = _Since(delegator, order), _Since(self.job, order)
        delegator._recorder.label_sources[order.ref] = self._carry_up
        self.job._recorder.label_sources[order.ref] = self._carry_down

    def leave_open(self) -> None:
        """The runner has stopped, so the delegate gains no more labels. It may raise `Refused`."""
        self._carry(self._below, self._above, self.order.actor, on_record=True)
        self.release()

    def release(self) -> None:
        self.delegator._recorder.label_sources.pop(self.order.ref, None)

    def _carry_up(self) -> set[str]:
        return self._carry(self._below, self._above, self.order.actor)

    def _carry_down(self) -> set[str]:
        return self._carry(self._above, self._below, self.job.actor)

    def _carry(
        self, source: _Since, target: _Since, actor: str | None, *, on_record: bool = False
    ) -> set[str]:
        """Returns the labels that the target's policy would not put on record, to be declared."""
        order, client = self.order, target.run.client
        gained = source.run._recorder.outside_labels(besides=order.ref)
        own, foreign = source.labels()
        gained |= own
        for holder in [order, *target.last()] if gained or foreign else ():
            gained -= _own_labels(holder)
            foreign -= _foreign_labels(holder)
        # Such a label cannot be declared, and a delegate's own step cannot be a parent.
        bringers = {_bringer(client, label, source.first_with(label)) for label in foreign}
        if not gained and not bringers:
            return set()
        labels, parents = sorted(gained), sorted(bringers)
        key = keys.carried_labels(order, labels + parents)
        carry = Proposal(
            kinds.TOOL,
            target.run.lineage,
            CARRY,
            [order, *parents],
            None,
            key,
            actor,
            labels=labels,
        ).encode()
        carry.framework = True
        try:
            step = client.send([carry])[0].admitted()
            if again := source.declared_after(step, labels):
                # The target has cleared what that step carried, and the source has read more.
                key = carry.key = keys.carried_labels(order, [*labels, *parents, again.ref])
                step = client.send([carry])[0].admitted()
        except Refused:
            if bringers or on_record:
                raise
            return gained
        outcome = outcome_for(step, "ok", actor=actor)
        client.commit(replace(outcome, key=keys.carried_labels_outcome(key)))
        return set()


class _Since:
    """The labels that one side has had since the order. Each look reads only what is new."""

    def __init__(self, run: Run, order: Node) -> None:
        self.run, self._order = run, order
        self._lock = threading.Lock()
        self._start = self._read_to = order.ref if run.lineage == order.lineage else ""
        self._own: set[str] = set()
        # By another partition's label, the first node that has it. None if that was passed over.
        self._foreign: dict[str, Node | None] = {}
        self._last: list[Node] = []
        # By label, the newest node that declared it, or that follows unread ones which may have.
        self._declared: dict[str, Node] = {}

    def labels(self) -> tuple[set[str], set[str]]:
        """Not those that the other side carried here."""
        with self._lock:
            self._catch_up()
            return set(self._own), set(self._foreign)

    def first_with(self, label: str) -> Node:
        """For a label of another partition."""
        with self._lock:
            if (first := self._foreign[label]) is None:
                marked = in_run(self.run.client, self.run.lineage, label_gains=True)
                carriers = (node for node in marked if gives_run_labels(node.header.core))
                first = next(node for node in carriers if label in node.envelope.labels)
                self._foreign[label] = first
            return first

    def declared_after(self, carry: Node, labels: list[str]) -> Node | None:
        with self._lock:
            nodes = [carry, *filter(None, map(self._declared.get, labels))]
        newest = max(nodes, key=lambda node: node.index or 0)
        return None if newest is carry else newest

    def last(self) -> list[Node]:
        with self._lock:
            self._catch_up()
            return self._last

    def _catch_up(self) -> None:
        read = partial(in_run, self.run.client, self.run.lineage)
        nodes = read(after=self._read_to, limit=_MOST_READ)
        if len(nodes) == _MOST_READ:
            # First, so that the marks cover all that lies before these.
            nodes, self._last = read(newest=_MOST_READ), []
            gains = filter(self._counts, read(label_gains=True, after=self._start))
            for node in [*gains, *read(label_sources=True)]:
                self._note(node, None)
            self._declared = dict.fromkeys(self._own, nodes[0])
        for node in nodes:
            self._read_to = node.ref
            if gives_run_labels(node.header.core):
                self._last = [node]
            if self._counts(node):
                self._note(node, node)
                self._declared |= dict.fromkeys(node.header.core.labels, node)

    def _counts(self, node: Node) -> bool:
        is_carried = keys.is_carried_labels(self._order, node.key)
        return gives_run_labels(node.header.core) and not is_carried

    def _note(self, node: Node, first: Node | None) -> None:
        self._own |= _own_labels(node)
        self._foreign = dict.fromkeys(_foreign_labels(node), first) | self._foreign


def _bringer(client: Client, label: str, node: Node) -> str:
    """The parent from which it has the label, such as the other partition's reply."""
    return next(ref for ref in node.parents if label in client.get(ref).envelope.labels)


def _foreign_labels(node: Node) -> set[str]:
    own = qualify(node.partition, "")
    return {label for label in node.envelope.labels if not label.startswith(own)}


def _own_labels(node: Node) -> set[str]:
    own = qualify(node.partition, "")
    return {label.removeprefix(own) for label in node.envelope.labels if label.startswith(own)}
