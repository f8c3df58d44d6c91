"""Where a program's calls go, and how they are resent to a served peer that is away."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, cast

from google.protobuf.message import Message

from fednode.errors import (
    Closed,
    FednodeError,
    Unauthenticated,
)
from fednode.graph.fields.values import SHARED_SIZES
from fednode.graph.header import Header
from fednode.graph.user_input import is_meant_as_ref
from fednode.processes import GRPC, in_children
from fednode.rpc.credentials import AccessToken, Credential
from fednode.rpc.declarations import NOT_DONE
from fednode.rpc.methods import method_for
from fednode.sdk.client.shared_calls import MOST_PART_BYTES, SharedCalls
from fednode.sdk.concurrency import is_abandoned, sheltered, sheltered_items
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.sdk.client.sent_values import SentValues

M = TypeVar("M", bound=Message)
T = TypeVar("T")

RETRY_SECONDS = 2.0

_LINGER_FOR_REPLICAS = 0.02
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# A program that seeds `random` must not put all of its workers in step.
_jitter = random.SystemRandom()


class Endpoint(Protocol):
    partition: str

    def call(self, request: Message, reply: type[M]) -> M: ...

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]: ...

    def close(self) -> None: ...


class HandedOver(NamedTuple):
    """An embedded peer's answer to a commit, with headers that need not be hashed again."""

    receipts: Sequence[api.Receipt]
    headers: Sequence[Header]


class Line(Protocol):
    """To one peer, or to a quorum of replicas."""

    secret: str

    def call(self, request: Message, reply: type[M], seconds: float | None = None) -> M: ...

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]: ...

    def close(self) -> None: ...


def _connection_for(credential: Credential) -> Line:
    if credential.replicas:
        from fednode.replication.client.connection import QuorumConnection

        return QuorumConnection(credential)
    from fednode.rpc.client import Connection

    pinned = credential.certificate.encode()
    return Connection(credential.partition, credential.address, pinned, secret=credential.secret)


class _Link:
    """One process's way to the peer."""

    def __init__(self, credential: Credential) -> None:
        self.connection = connection = _connection_for(credential)
        self.shared = SharedCalls(
            lambda request: connection.call(request, api.CommitResponse),
            _LINGER_FOR_REPLICAS if credential.replicas else 0.0,
        )
        self._sent: SentValues | None = None

    @property
    def sent(self) -> SentValues:
        """Loaded late, since most programs send no long value."""
        if self._sent is None:
            from fednode.sdk.client.sent_values import SentValues

            self._sent = SentValues()
        return self._sent


class Remote:
    def __init__(
        self,
        credential: Credential,
        retry_for: float = RETRY_SECONDS,
        reread: Callable[[], str] | None = None,
    ) -> None:
        """`reread` gives the owner's secret, which a peer replaces when it freezes."""
        self._reread = reread
        self.partition = credential.partition
        self._credential = credential
        # Those that its token is confined to, if any. The peer goes by its own records.
        self.actor = credential.actor if isinstance(credential, AccessToken) else ""
        self.lineage = credential.lineage
        self._retry_for = retry_for
        self._closed = False
        self._unlink()
        in_children(self, Remote._unlink)

    def call(self, request: Message, reply: type[M]) -> M:
        return sheltered(partial(self._call, request, reply))

    def call_within(self, seconds: float, request: Message, reply: type[M]) -> M:
        """Once, and in this thread, for a program that handles its own signals."""
        return self._connection.call(request, reply, seconds)

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        return sheltered_items(self._stream(request, reply))

    def close(self) -> None:
        sheltered(self._close)

    def _unlink(self) -> None:
        self._linking = threading.Lock()
        self._link: _Link | None = None

    def _linked(self) -> _Link:
        """Not before the first call, so that a server's parent process need never start gRPC."""
        with self._linking:
            if self._closed:
                raise Closed(f"the connection to {self.partition} is closed")
            if self._link is None:
                # A child that was forked during the import would wait for it for ever.
                with GRPC:
                    self._link = _Link(self._credential)
            return self._link

    @property
    def _connection(self) -> Line:
        return self._linked().connection

    def _close(self) -> None:
        with self._linking:
            self._closed = True
        if self._link is not None:
            self._link.connection.close()

    def _call(self, request: Message, reply: type[M]) -> M:
        link = self._linked()
        if isinstance(request, api.CommitRequest):
            # A key is what makes the resend safe.
            for proposal in request.proposals:
                proposal.key = proposal.key or keys.for_resending()
            alone = partial(link.connection.call, reply=api.CommitResponse)
            send = link.shared.commit if self._is_quick(request) else alone
            # What replicas share in their stores differs, so they could not agree on a base.
            if request.ByteSize() >= SHARED_SIZES.start and not self._credential.replicas:
                send = partial(link.sent.commit, send=send)
            return cast("M", self._retrying(request, partial(send, request)))
        return self._retrying(request, lambda: link.connection.call(request, reply))

    def _stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        """Is sent again only until its first answer, so that none arrives twice."""

        def begin() -> tuple[M | None, Iterator[M]]:
            answers = self._connection.stream(request, reply)
            return next(answers, None), answers

        first, rest = self._retrying(request, begin)
        if first is not None:
            yield first
            yield from rest

    def _is_quick(self, request: api.CommitRequest) -> bool:
        """A large commit, or one that waits for another peer, must hold up no other thread's."""
        own = f"{self.partition}@"
        return request.ByteSize() <= MOST_PART_BYTES and all(
            parent.name.startswith(own) or not is_meant_as_ref(parent.name)
            for proposal in request.proposals
            for parent in proposal.parents
        )

    def _retrying(self, request: Message, send: Callable[[], T]) -> T:
        caught: tuple[type[FednodeError], ...] = (
            Unauthenticated,
            *method_for(request).declared.resent_after,
        )
        pause, deadline, doubt = _FIRST_PAUSE, None, None
        while True:
            secret = self._connection.secret
            try:
                return send()
            except caught as error:
                if isinstance(error, Unauthenticated) and self._reread is not None:
                    self._connection.secret = self._reread() or secret
                    if self._connection.secret != secret:
                        continue
                # An attempt that may have been carried out is graver news than a later refusal.
                if not isinstance(error, (*NOT_DONE, Unauthenticated)):
                    doubt = error
                # Counted from the first failure, which may itself have taken long to show.
                now = time.monotonic()
                deadline = deadline or now + self._retry_for
                if now >= deadline or isinstance(error, Unauthenticated) or is_abandoned():
                    raise (doubt or error) from None
            time.sleep(min(pause * _jitter.uniform(0.5, 1.0), deadline - now))
            pause = min(2 * pause, _LONGEST_PAUSE)
