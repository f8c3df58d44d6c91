"""A run: the steps of one lineage, and the delegations that leave it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Self, Unpack

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.node import Declined, Node
from fednode.graph.refs import Ref
from fednode.graph.times import When
from fednode.partition.proposal import Proposal, ref_of, text_of, texts_of
from fednode.sdk.awaiting import awaitable
from fednode.sdk.client import node_from
from fednode.sdk.keys import key_about
from fednode.sdk.step import Step
from fednode.sdk.trail import Options, Trail
from fednode.v1 import api_pb2 as api


class Run:
    """Leaving its `with` block leaves it open. Only `close` closes it."""

    def __init__(self, trail: Trail) -> None:
        self._trail = trail

    @property
    def lineage(self) -> str:
        return self._trail.lineage

    @property
    def actor(self) -> str | None:
        return self._trail.actor

    @property
    def last(self) -> list[str]:
        """The parents that this thread's or task's next step would have."""
        return list(self._trail.cursor.parents())

    def step(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None = None,
        *,
        record: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Step:
        """For `with` or `async with`. If the step is refused, the block never runs."""
        if text_of("kind", kind) == kinds.DELEGATION:
            raise InvalidInput(
                "a delegation has no block: its outcome is its reply",
                remedy="Use `run.delegate`, and then `run.receive`.",
            )
        return Step(self._trail, self._trail.proposal(kind, name, fields, record, options))

    def commit(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None = None,
        *,
        record: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Commits a step that has no block to run, and so no outcome yet."""
        proposal = self._trail.proposal(kind, name, fields, record, options)
        return self._trail.attempt(proposal).committed.node

    def delegate(
        self,
        name: str,
        *,
        to: str | None = None,
        scope: Iterable[str] | None = None,
        fields: Mapping[str, Any] | None = None,
        delegate: str | None = None,
        expires: When | timedelta | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Hands `fields` to the partition `to`, and there to the actor `delegate`, if named."""
        if isinstance(scope, str):
            raise InvalidInput(f"a scope is a list of globs, as in [{scope!r}]")
        globs = None if scope is None else texts_of("scope", scope)
        record = {"to": to, "actor": delegate, "scope": globs, "expires": expires}
        return self.commit(kinds.DELEGATION, name, fields, record=record, **options)

    def receive(self, reply: str | Node) -> Node:
        """Records a reply as its delegation's outcome, and returns that, with the proven fields.

        Given the delegation instead, it asks the delegate's peer for the reply. Raises
        `Declined` if the delegate refused or failed.
        """
        trail = self._trail
        message = receive_message(trail, ref_of(reply), reply_to=self._is_delegation(reply))
        if message.kind != kinds.REPLY or message.under is None:
            raise InvalidInput(f"{message.ref} is a {message.kind}, not a reply")
        order = trail.client.get(message.under)
        if order.lineage != self.lineage:
            raise InvalidInput(f"{message.ref} answers a delegation of {order.lineage}")
        key = key_about(order, kinds.OUTCOME)
        parents = [order.ref, message.ref]
        proposal = Proposal(
            kinds.OUTCOME, self.lineage, order.name, parents, key=key, actor=order.actor
        )
        outcome, replayed, _ = trail.client.send([proposal.encode()])[0]
        # Whatever was done while the delegate worked stays among the next step's ancestors.
        meanwhile = tuple(
            ref for ref in trail.cursor.get().last if ref not in (order.ref, outcome.ref)
        )
        trail.cursor.move_to(outcome, meanwhile, replaying=replayed)
        if outcome.record["status"] != "ok":
            raise Declined(outcome, message)
        return outcome

    def close(self, status: str = "done", fields: Mapping[str, Any] | None = None) -> Node:
        """Ends the run for good: any later step in its lineage is refused."""
        record = {"status": status}
        return self._trail.client.commit(
            Proposal(
                kinds.CLOSE,
                self.lineage,
                kinds.CLOSE,
                self.last,
                fields,
                "~close",
                self.actor,
                record=record,
            )
        )

    acommit = awaitable(commit)
    adelegate = awaitable(delegate)
    areceive = awaitable(receive)
    aclose = awaitable(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: Any) -> None:
        return None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: Any) -> None:
        return None

    def _is_delegation(self, node: str | Node) -> bool:
        client, ref = self._trail.client, Ref.parse(ref_of(node))
        return ref.partition == client.partition and client.get(node).kind == kinds.DELEGATION


def receive_message(trail: Trail, ref: str, *, reply_to: bool) -> Node:
    request = api.ReceiveRequest(ref=ref, reply_to=reply_to)
    return node_from(trail.client.endpoint.call(request, api.ReceiveResponse).node)
