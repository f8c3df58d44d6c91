"""The delegate's side: a run under a delegation, which ends with a reply."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

from fednode.errors import FednodeError, StepFailed
from fednode.graph import kinds
from fednode.graph.names import delegated_lineage
from fednode.graph.node import Declined, Node, Refused
from fednode.graph.refs import Ref
from fednode.sdk.argument_checks import fields_of
from fednode.sdk.client import seen_secrets
from fednode.sdk.client.client import Client, request_at
from fednode.sdk.concurrency import awaitable, in_thread
from fednode.sdk.run import ambient
from fednode.sdk.run.recorder import OnDivergence, Options, Recorder
from fednode.sdk.run.run import Run


class Job(Run):
    """A run under a delegation, which ends with a reply.

    If its block raises, it replies `refused` or `failed`, with no field, and raises again.
    """

    def __init__(
        self,
        client: Client,
        delegation: Ref,
        actor: str | None,
        zone: str | None,
        on_divergence: OnDivergence,
    ) -> None:
        lineage = delegated_lineage(client.partition, delegation.id)
        super().__init__(Recorder(client, lineage, actor, zone, [str(delegation)], on_divergence))
        self._delegation = str(delegation)
        self.replied: Node | None = None
        if delegation.partition == client.partition and seen_secrets.any_known():
            # A hand-off takes the conversation with it. The token may not reach the delegator.
            with suppress(FednodeError):
                seen_secrets.share(client.get(self._delegation).lineage, lineage)

    @cached_property
    def request(self) -> Node:
        """The delegation, its fields checked against its owner's log."""
        return request_at(self.client, self._delegation)

    def reply(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> Node:
        """Ends the work. Only these fields reach the delegator."""
        return self._reply("done", fields_of(values, named))

    def refuse(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> Node:
        """Replies `refused`."""
        return self._reply("refused", fields_of(values, named))

    def fail(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> Node:
        """Replies `failed`."""
        return self._reply("failed", fields_of(values, named))

    areply = awaitable(reply, shielded=True)
    arefuse = awaitable(refuse, shielded=True)
    afail = awaitable(fail, shielded=True)

    def __enter__(self) -> Self:
        self._begin()
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        ambient.leave(self)
        self._end(raised[1])

    async def __aenter__(self) -> Self:
        await in_thread(self._begin)
        return super().__enter__()

    async def __aexit__(self, *raised: Any) -> None:
        ambient.leave(self)
        await in_thread(partial(self._end, raised[1]), shielded=True)

    def _begin(self) -> None:
        self._recorder.actor = self._recorder.actor or self.request.record["actor"] or None
        # The block must not start on a ref that proves nothing.
        self.request  # noqa: B018

    def _end(self, error: BaseException | None) -> None:
        if self.replied is not None or not isinstance(error, Exception):
            return
        # These say nothing of the work, which this or another process may still finish.
        if isinstance(error, FednodeError) and not isinstance(
            error, Refused | Declined | StepFailed
        ):
            return
        try:
            reply = self._reply("refused" if isinstance(error, Refused) else "failed", {})
        except FednodeError as failure:
            error.add_note(f"fednode could not reply to {self._delegation}: {failure}")
        else:
            error.add_note(f"The delegator's answer is {reply.ref}")

    def _reply(self, status: str, fields: Mapping[str, Any]) -> Node:
        recorder = self._recorder
        proposal = recorder.proposal(
            kinds.REPLY, self.request.name, fields, {"status": status}, Options()
        )
        self.replied = recorder.commit(proposal)
        return self.replied
