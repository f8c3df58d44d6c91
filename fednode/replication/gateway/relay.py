"""Stands where a peer's API would, and passes each call on under its caller's own key."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from fednode.partition.auth.caller import Caller
from fednode.replication import handling
from fednode.replication.client.connection import QuorumConnection
from fednode.replication.gateway.callers import KnownCallers
from fednode.rpc import methods
from fednode.rpc.credentials import AccessToken
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire


@dataclass(frozen=True, slots=True, kw_only=True)
class SecretHolder(Caller):
    """It lasts for one request. The rest of it is only what the replicas said of this secret."""

    secret: str = field(repr=False)
    # The owner's token has none, and is given an `actor` when it signs in to the console.
    token_has_actor: bool


class Relay(methods.Service):
    def __init__(self, token: AccessToken, check_not_draining: Callable[[], None]) -> None:
        self.own = QuorumConnection(token)
        # A connection bounds its calls, and those that wait must leave room for the rest.
        self.for_waits = QuorumConnection(token)
        self._callers = KnownCallers(token.partition, self._ask_who)
        self._check_not_draining = check_not_draining

    def identify(self, secret: str) -> SecretHolder:
        who = self._callers.who(secret)
        expires = who.expires if who.HasField("expires") else None
        rights = who.scope, who.actor, who.lineage, expires, tuple(who.roles)
        return SecretHolder(*rights, secret=secret, token_has_actor=bool(who.actor))

    def dispatch(self, method: methods.Method, caller: object, request: Message) -> Any:
        """It checks no scope, since the replicas do."""
        holder, shared = cast("SecretHolder", caller), self.own
        if isinstance(request, api.WaitRequest):
            self._check_not_draining()
            shared = self.for_waits
        if not holder.token_has_actor:
            _name_actor(request, holder.actor)
        described = methods.API.methods_by_name[method.name]
        line, reply = shared.for_token(holder.secret), GetMessageClass(described.output_type)
        return (line.stream if described.server_streaming else line.call)(request, reply)

    def close(self) -> None:
        self.own.close()
        self.for_waits.close()

    def _ask_who(self, secret: str) -> wire.IdentifiedCaller:
        (page,) = self.own.for_token(secret).quorum.read(handling.IDENTIFY, b"")
        return wire.IdentifiedCaller.FromString(page)


def _name_actor(request: Message, actor: str) -> None:
    if isinstance(request, api.CommitRequest):
        for proposal in request.proposals:
            proposal.actor = proposal.actor or actor
    elif isinstance(request, api.ReadStandingRequest):
        request.actor = actor
