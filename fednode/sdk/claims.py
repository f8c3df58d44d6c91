"""The worker's side of a queued step. Exactly one claim wins."""

from __future__ import annotations

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.partition.proposal import Proposal
from fednode.sdk.client import Client
from fednode.sdk.step import Step
from fednode.sdk.trail import Trail


class Claim(Step):
    """Making one claims the step. Its `with` block then records the outcome."""

    def __init__(self, client: Client, queued: Node, actor: str | None) -> None:
        proposal = Proposal(kinds.DISPATCH, queued.lineage, queued.name, [queued], actor=actor)
        self.dispatch = client.commit(proposal)
        super().__init__(Trail(client, queued.lineage, actor, None, [self.dispatch.ref]), proposal)
        self._queued = queued

    @property
    def node(self) -> Node:
        return self._queued

    def begin(self) -> bool:
        running = super().begin()
        # The outcome then names the claim as a parent, as it would an inner step.
        self._entered = ()
        return running

    def _admit(self) -> tuple[Node, str]:
        return self._queued, ""
