"""The worker's side of a queued step. Exactly one claim wins."""

from __future__ import annotations

import threading

from fednode.errors import AlreadyRecorded, InvalidInput, Lapsed
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal
from fednode.rpc.api_values import QUEUED
from fednode.sdk.client.client import Client, as_needed
from fednode.sdk.concurrency import if_abandoned
from fednode.sdk.run.recorder import Recorder
from fednode.sdk.run.step import Step


class Claim(Step):
    """Making one claims the step. Its `with` block then records the outcome."""

    def __init__(self, client: Client, queued: Node, actor: str | None) -> None:
        proposal = Proposal(kinds.DISPATCH, queued.lineage, queued.name, [queued], actor=actor)
        self.dispatch = client.commit(proposal)
        super().__init__(
            Recorder(client, queued.lineage, actor, None, [self.dispatch.ref]), proposal
        )
        self._queued = queued
        # Taken for good, by the block or by a withdrawal: never both.
        self._use = threading.Lock()
        if_abandoned(self._withdraw_unentered)

    @property
    def node(self) -> Node:
        return self._queued

    def begin(self) -> bool:
        running = super().begin()
        # The outcome then names the claim as a parent, as it would an inner step.
        self._entered = ()
        return running

    def _admit(self) -> tuple[Node, str]:
        if not self._use.acquire(blocking=False):
            raise InvalidInput(
                f"the claim of {self.ref} was interrupted",
                remedy="Run the step's producer again, which queues it anew.",
            )
        if_abandoned(self._withdraw_entered)
        return self._queued, ""

    def _withdraw_unentered(self) -> None:
        if self._use.acquire(blocking=False):
            self._send_outcome("interrupted", [self.dispatch.ref])

    def _withdraw_entered(self) -> None:
        self._running = False
        self.cursor.set(self._before)
        self._send_outcome("interrupted", [self.dispatch.ref])


def claim_oldest(client: Client, lineage: str, actor: str | None) -> Claim | None:
    """A step that has lapsed stays queued until an operator resolves it, but is not offered."""
    for step in as_needed(client, lineage=lineage, pending=QUEUED, skip_lapsed=True):
        try:
            return Claim(client, step, actor)
        except AlreadyRecorded:
            pass
        except Lapsed as lapsed:
            if lapsed.cause == Lapsed.POLICY_REVOKED:
                break
    return None
