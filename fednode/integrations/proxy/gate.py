"""What the proxy asks of the peer: to admit a step, and to record how it ended."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import trio

from fednode.errors import (
    Closed,
    DirectoryBusy,
    FednodeError,
    InvalidInput,
    NoAnswer,
    StorageFailure,
)
from fednode.graph import kinds
from fednode.graph.fields.argument_types import unmarked
from fednode.graph.fields.exact_json import exact_fields
from fednode.graph.node import Node, Refused
from fednode.graph.proposal import Proposal
from fednode.integrations.proxy.calls import SERVER, CallEnding
from fednode.integrations.proxy.messages import LIST_TOOLS
from fednode.integrations.proxy.peer_access import PeerAccess
from fednode.rpc.api_values import RefusalState
from fednode.rpc.declarations import PASSING
from fednode.sdk.client.answers import standing_of
from fednode.sdk.client.client import Committed, in_run
from fednode.sdk.peer import Peer
from fednode.sdk.run import keys
from fednode.sdk.run.outcomes import outcome_for
from fednode.v1 import api_pb2 as api

T = TypeVar("T")

_LOOK_SECONDS = 0.3
# How long a result is held for a peer that is away, and how long a proxy that is ending waits.
_RECORD_SECONDS, _LAST_SECONDS = 10.0, 8.0
_AWAY = (*PASSING, Closed, DirectoryBusy, StorageFailure)
_TOO_LARGE = "The tool ran, and its result is too large to record."
# A server's list of tools is compared with so many of its run's newest.
_MOST_LISTS = 32
_MOST_UNASKED = 100

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProxySettings:
    peer: PeerAccess
    server: str
    actor: str | None
    wait: float


@dataclass
class Recording:
    """An outcome on its way to the peer."""

    over: trio.Event = field(default_factory=trio.Event)
    is_durable: bool = False

    async def succeeded(self) -> bool:
        if not self.over.is_set():
            with trio.move_on_after(_RECORD_SECONDS):
                await self.over.wait()
        return self.is_durable


class Gate:
    def __init__(self, settings: ProxySettings, errands: trio.Nursery) -> None:
        self._settings = settings
        self.errands = errands
        self._listing = trio.Lock()
        self._waits: set[trio.CancelScope] = set()
        self._last_moment = math.inf
        self._unasked = 0

    def wind_down(self) -> None:
        """A peer that hangs must not keep a proxy that is ending."""
        self._last_moment = min(self._last_moment, trio.current_time() + _LAST_SECONDS)
        for wait in self._waits:
            wait.deadline = self._last_moment

    async def admit(
        self, run: str, name: str, fields: dict[str, Any], patience: trio.CancelScope
    ) -> Node:
        """Raises `Refused`. Cancelling `patience` ends a wait for approval, but never a commit."""
        propose = partial(self._propose, run, name, fields)
        committed = await propose()
        if committed.is_refusal and committed.refused().approvable and self._settings.wait:
            _log.warning("a call waits for `fednode approve %s`", committed.node.ref)
            patience.deadline = trio.current_time() + self._settings.wait
            policies = {""}
            with patience:
                while committed.is_refusal and committed.refused().approvable:
                    await self._until_answered(committed.node.ref, policies)
                    # A call that was cancelled meanwhile must not use up its approval.
                    await trio.lowlevel.checkpoint_if_cancelled()
                    committed = await propose()
        # It may be kept for long, and must not keep values that are erased meanwhile.
        return Node(committed.admitted().header)

    def end(self, step: Node, ending: CallEnding) -> Recording:
        """Goes on whatever becomes of the caller, and for as long as the peer is away."""
        recording = Recording()
        with suppress(InvalidInput):
            recording.is_durable = bool(self._at_once(self._outcome(step, ending).encode()))
        if recording.is_durable:
            recording.over.set()
        else:
            self.errands.start_soon(self._end, step, ending, recording)
        return recording

    def admit_and_end(
        self, run: str, name: str, fields: dict[str, Any], ending: CallEnding
    ) -> Recording:
        """For a result that no admitted call has asked for. It fails if the step is refused."""
        recording = Recording()

        async def record() -> None:
            with suppress(FednodeError):
                step = (await self._propose(run, name, fields)).admitted()
                await self._end(step, ending, recording)
            self._unasked -= 1
            recording.over.set()

        # A server could send them faster than the peer takes them.
        if self._unasked < _MOST_UNASKED:
            self._unasked += 1
            self.errands.start_soon(record)
        else:
            recording.over.set()
        return recording

    async def record_tools(self, run: str, tools: list[Any], definitions: dict[str, str]) -> None:
        """Unless they are those that the run last recorded for this server."""
        async with self._listing:
            if await self._use(partial(self._last_definitions, run)) == definitions:
                return
            fields = {"definitions": definitions}
            try:
                listed = await self._propose(run, LIST_TOOLS, fields | {"tools": tools})
            except InvalidInput:
                listed = await self._propose(run, LIST_TOOLS, fields)
            # A refusal holds the same fields, so it is as good a record.
            if not listed.is_refusal:
                await self.end(listed.node, CallEnding("ok", {})).succeeded()

    async def _use(self, work: Callable[[Peer], T]) -> T:
        """Shielded, or a step could be admitted and nobody learn of it."""
        self._waits.add(wait := trio.CancelScope(shield=True, deadline=self._last_moment))
        try:
            with wait:
                return await trio.to_thread.run_sync(
                    self._settings.peer.use, work, abandon_on_cancel=True
                )
        finally:
            self._waits.remove(wait)
        why = "the proxy was stopped before the peer answered"
        _log.warning("%s, so a step may be in doubt", why)
        raise NoAnswer(why)

    async def _propose(self, run: str, name: str, fields: dict[str, Any]) -> Committed:
        fields = unmarked(fields | {SERVER: self._settings.server})
        key, actor = keys.for_resending(), self._settings.actor
        wire = Proposal(kinds.TOOL, run, name, fields=fields, key=key, actor=actor).encode()
        wire.peer_places, wire.framework = True, name == LIST_TOOLS
        return self._at_once(wire) or await self._use(lambda peer: peer.send([wire])[0])

    def _at_once(self, wire: api.Proposal) -> Committed | None:
        return None if self._waits else self._settings.peer.send_at_once(wire)

    def _outcome(self, step: Node, ending: CallEnding) -> Proposal:
        outcome = outcome_for(step, ending.status, actor=self._settings.actor)
        return replace(outcome, fields=ending.fields)

    async def _until_answered(self, refusal: str, policies: set[str]) -> None:
        """It looks now and then, since a long wait on the peer would keep its directory locked."""
        while True:
            await trio.sleep(_LOOK_SECONDS)
            with suppress(*_AWAY):
                standing = await self._use(partial(standing_of, refusal=refusal))
                if standing.state != RefusalState.WAITING or standing.new_policy not in policies:
                    policies.add(standing.new_policy)
                    return

    async def _end(self, step: Node, ending: CallEnding, recording: Recording) -> None:
        outcome = self._outcome(step, ending)
        try:
            try:
                await self._send_until_taken(outcome)
            except InvalidInput:
                # The effect has happened, so the step keeps its status.
                fields: dict[str, Any] = {"content": [{"type": "text", "text": _TOO_LARGE}]}
                if kind := ending.fields.get("error_type"):
                    fields |= {"error": _TOO_LARGE, "error_type": kind}
                await self._send_until_taken(replace(outcome, fields=fields))
            recording.is_durable = True
        except FednodeError as error:
            _log.warning("the peer took no outcome for %s: error[%s]", step.ref, error.code)
        finally:
            recording.over.set()

    async def _send_until_taken(self, outcome: Proposal) -> None:
        wire = outcome.encode()
        while True:
            try:
                await self._use(lambda peer: peer.send([wire]))
                return
            except _AWAY:
                if trio.current_time() >= self._last_moment:
                    raise
                await trio.sleep(_LOOK_SECONDS)

    def _last_definitions(self, run: str, peer: Peer) -> object:
        lists = [one for one in in_run(peer, run, name=LIST_TOOLS) if one.kind != kinds.OUTCOME]
        for header in reversed(lists[-_MOST_LISTS:]):
            fields = exact_fields(peer.get(header))
            if fields.get(SERVER) == self._settings.server:
                return fields.get("definitions")
        return None


@asynccontextmanager
async def open_gate(settings: ProxySettings) -> AsyncIterator[Gate]:
    async with trio.open_nursery() as errands:
        yield (gate := Gate(settings, errands))
        gate.wind_down()
        errands.cancel_scope.deadline = trio.current_time() + _LAST_SECONDS


def words_for(error: FednodeError) -> str:
    """What a model or a person is told of a call that did not run."""
    if not isinstance(error, Refused):
        return f"The call did not run, since it could not be judged. error[{error.code}]: {error}"
    if not error.approvable:
        return f"Refused by policy. {error.for_model}"
    return (
        f"Refused by policy. {error.for_model} The call waits for approval. Ask an approver to "
        f"run `fednode approve {error.refusal.ref}`, then repeat it with the same arguments."
    )
