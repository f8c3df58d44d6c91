"""Where a program's calls go: to a peer in this process, or to one that is served."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from google.protobuf.message import Message

from fednode.errors import (
    Closed,
    FednodeError,
    Unauthenticated,
)
from fednode.graph.user_input import is_meant_as_ref
from fednode.processes import GRPC, in_children
from fednode.rpc.credentials import Credential
from fednode.rpc.declarations import NOT_DONE, PASSING
from fednode.rpc.methods import method_for
from fednode.sdk.concurrency import is_abandoned, sheltered, sheltered_items
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.rpc.client import Connection

# Commits that threads make at the same time share one call, since a call costs more than a node.
#
# Invariant: each thread gets what it would have got alone. A request is stored whole or not at all,
# so after an error that may be one thread's own, each sends its part again by itself.

# While the peer works on one call, the next is being filled.
_CALLS_AT_ONCE = 2
_MOST_PARTS = 256
MOST_PART_BYTES = 16 * 1024


class _Part:
    def __init__(self, request: api.CommitRequest) -> None:
        self.request = request
        self.woken = threading.Lock()
        self.woken.acquire()
        self.leads = False
        self.answer: api.CommitResponse | FednodeError | None = None


class SharedCalls:
    def __init__(self, send: Callable[[api.CommitRequest], api.CommitResponse]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._waiting: list[_Part] = []
        self._calls = 0

    def commit(self, request: api.CommitRequest) -> api.CommitResponse:
        """Not for the main thread, whose call a signal could end at any point."""
        part = _Part(request)
        with self._lock:
            at_once = part.leads = self._calls < _CALLS_AT_ONCE
            if at_once:
                self._calls += 1
            else:
                self._waiting.append(part)
        if not at_once:
            part.woken.acquire()
        if part.leads:
            try:
                self._lead(part)
            finally:
                self._hand_on()
        if isinstance(part.answer, FednodeError):
            raise part.answer
        return self._send(request) if part.answer is None else part.answer

    def _lead(self, first: _Part) -> None:
        with self._lock:
            others, self._waiting = self._waiting[:_MOST_PARTS], self._waiting[_MOST_PARTS:]
        if not others:
            first.answer = self._send(first.request)
            return
        parts, whole = [first, *others], api.CommitRequest()
        try:
            for part in parts:
                whole.MergeFrom(part.request)
            receipts, start = self._send(whole).receipts, 0
            for part in parts:
                end = start + len(part.request.proposals)
                part.answer, start = api.CommitResponse(receipts=receipts[start:end]), end
        except FednodeError as error:
            if isinstance(error, PASSING):
                for part in parts:
                    part.answer = copy(error)
        finally:
            for part in others:
                part.woken.release()

    def _hand_on(self) -> None:
        with self._lock:
            if self._waiting:
                successor = self._waiting.pop(0)
                successor.leads = True
                successor.woken.release()
            else:
                self._calls -= 1


M = TypeVar("M", bound=Message)

T = TypeVar("T")

RETRY_SECONDS = 2.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# A program that seeds `random` must not put all of its workers in step.
_jitter = random.SystemRandom()


class Endpoint(Protocol):
    partition: str

    def call(self, request: Message, reply: type[M]) -> M: ...

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]: ...

    def close(self) -> None: ...


class _Link:
    """One process's way to the peer."""

    def __init__(self, credential: Credential) -> None:
        from fednode.rpc.client import Connection

        self.connection = connection = Connection(
            credential.partition,
            credential.address,
            credential.certificate.encode(),
            secret=credential.secret,
        )
        self.shared = SharedCalls(lambda request: connection.call(request, api.CommitResponse))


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
        self._retry_for = retry_for
        self._closed = False
        self._unlink()
        in_children(self, Remote._unlink)

    def call(self, request: Message, reply: type[M]) -> M:
        return sheltered(partial(self._call, request, reply))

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
    def _connection(self) -> Connection:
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
            if self._is_quick(request):
                return cast("M", self._retrying(request, partial(link.shared.commit, request)))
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
