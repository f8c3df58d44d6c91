"""A hand-off that is not yet answered.

The peer holds labels within a lineage. A delegation takes them down and its reply brings them
back, but in between both sides may take steps. So a label that one side gains is put on record
in the other, where it holds for any process.
"""

from __future__ import annotations

import threading
from contextvars import Context
from dataclasses import replace

from fednode.graph import kinds
from fednode.graph.envelope import gives_run_labels
from fednode.graph.names import qualify
from fednode.graph.node import Node, Refused
from fednode.graph.proposal import Proposal
from fednode.graph.refs import Ref
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.run import keys
from fednode.sdk.run.cursor import Position
from fednode.sdk.run.job import Job
from fednode.sdk.run.outcomes import outcome_for
from fednode.sdk.run.run import Run

CARRY = "carry-labels"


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
            foreign = {label: foreign[label] for label in foreign.keys() - _foreign_labels(holder)}
        if not gained and not foreign:
            return set()
        # Such a label cannot be declared, and a delegate's own step cannot be a parent.
        bringers = {_bringer(client, label, node) for label, node in foreign.items()}
        labels, parents = sorted(gained), sorted(bringers)
        key = keys.carried_labels(order, labels + parents)
        try:
            step = client.commit(
                Proposal(
                    kinds.TOOL,
                    target.run.lineage,
                    CARRY,
                    [order, *parents],
                    None,
                    key,
                    actor,
                    labels=labels,
                )
            )
        except Refused:
            if foreign or on_record:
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
        self._read_to = order.ref if run.lineage == order.lineage else ""
        self._own: set[str] = set()
        # By another partition's label, the first node that has it.
        self._foreign: dict[str, Node] = {}
        self._last: list[Node] = []

    def labels(self) -> tuple[set[str], dict[str, Node]]:
        """Not those that the other side carried here."""
        with self._lock:
            self._catch_up()
            return set(self._own), dict(self._foreign)

    def last(self) -> list[Node]:
        with self._lock:
            self._catch_up()
            return self._last

    def _catch_up(self) -> None:
        for node in in_run(self.run.client, self.run.lineage, after=self._read_to):
            self._read_to = node.ref
            if gives_run_labels(node.header.core):
                self._last = [node]
                if not keys.is_carried_labels(self._order, node.key):
                    self._own |= _own_labels(node)
                    self._foreign = dict.fromkeys(_foreign_labels(node), node) | self._foreign


def _bringer(client: Client, label: str, node: Node) -> str:
    """The parent from which it has the label, such as the other partition's reply."""
    return next(ref for ref in node.parents if label in client.get(ref).envelope.labels)


def _foreign_labels(node: Node) -> set[str]:
    own = qualify(node.partition, "")
    return {label for label in node.envelope.labels if not label.startswith(own)}


def _own_labels(node: Node) -> set[str]:
    own = qualify(node.partition, "")
    return {label.removeprefix(own) for label in node.envelope.labels if label.startswith(own)}
