"""Where a program's calls go: to a peer in this process, or to one that is served."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from typing import Protocol, TypeVar, cast

from google.protobuf.message import Message

from fednode.daemon.peer import OpenPeer
from fednode.errors import DatabaseAway, Draining, Fenced, NoAnswer, Overloaded
from fednode.partition.caller import THE_OWNER
from fednode.rpc.credentials import Credential
from fednode.rpc.methods import method_for
from fednode.v1 import api_pb2 as api

M = TypeVar("M", bound=Message)

_PAUSES = (0.05, 0.1, 0.25, 0.5, 1.0)
# Sending one of these twice would make two secrets.
_SENT_ONCE = (api.CreateTokenRequest, api.CreateGrantRequest)


class Endpoint(Protocol):
    partition: str

    def call(self, request: Message, reply: type[M]) -> M: ...

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]: ...

    def close(self) -> None: ...


class Embedded:
    def __init__(self, peer: OpenPeer) -> None:
        self.partition = peer.member.partition.prefix
        self._peer = peer
        self._api = peer.api(embedded=True)

    def call(self, request: Message, reply: type[M]) -> M:
        return cast("M", getattr(self._api, method_for(request).handler)(THE_OWNER, request))

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        return cast("Iterator[M]", self.call(request, reply))

    def close(self) -> None:
        self._peer.close()


class Remote:
    def __init__(self, credential: Credential) -> None:
        from fednode.rpc.client import Connection

        self.partition = credential.partition
        self._connection = Connection(
            credential.partition,
            credential.address,
            credential.certificate.encode(),
            secret=credential.secret,
        )

    def call(self, request: Message, reply: type[M]) -> M:
        if isinstance(request, api.CommitRequest):
            # A key is what makes the resend safe.
            for proposal in request.proposals:
                proposal.key = proposal.key or f"~{secrets.token_urlsafe(16)}"
        for pause in () if isinstance(request, _SENT_ONCE) else _PAUSES:
            try:
                return self._connection.call(request, reply)
            except (NoAnswer, Overloaded, Draining, Fenced, DatabaseAway):
                time.sleep(pause)
        return self._connection.call(request, reply)

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        return self._connection.stream(request, reply)

    def close(self) -> None:
        self._connection.close()
