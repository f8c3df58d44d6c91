"""The way to the peer, for a program that stays and so must not keep its directory locked."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message

from fednode.errors import Closed, FednodeError, NoAnswer, Unauthenticated, Unreachable
from fednode.sdk.client.client import Client, Committed
from fednode.sdk.client.endpoint import Remote
from fednode.sdk.peer import Peer, connect
from fednode.v1 import api_pb2 as api

M = TypeVar("M", bound=Message)
T = TypeVar("T")

# It keeps a directory this long, and then leaves it for longer than others take to look again.
_HOLD_SECONDS, _GAP_SECONDS = 0.5, 0.06
_CLOSE_SECONDS = 2.0
# The longest that other traffic waits behind one request, and the largest commit that is tried so.
_HASTY_SECONDS, _HASTY_BYTES = 0.05, 64 * 1024


class _Hasty:
    """An endpoint that fails rather than keep its caller waiting."""

    def __init__(self, remote: Remote) -> None:
        self.partition, self._remote = remote.partition, remote

    def call(self, request: Message, reply: type[M]) -> M:
        return self._remote.call_within(_HASTY_SECONDS, request, reply)

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        raise NoAnswer("a stream may take long")

    def close(self) -> None:
        """The connection is not its own."""


class PeerAccess:
    def __init__(self, directory: Path, token: Path | None) -> None:
        self._directory, self._token = directory, token
        self._turn = threading.Lock()
        self._served = None if token is None else connect(token)
        self._opened: Peer | None = None
        self._held_until = 0.0
        # The served peer, if its last answer came quickly.
        self._prompt: Client | None = None

    def default_run(self) -> str:
        """The same for every proxy of an agent, and after a restart, so that no label is lost."""

        def base(peer: Peer) -> str:
            return (isinstance(peer.endpoint, Remote) and peer.endpoint.lineage) or peer.partition

        return f"{self.use(base)}/mcp"

    def use(self, work: Callable[[Peer], T]) -> T:
        """Blocks. `work` must be safe to repeat, since `serve` may start or stop at any time."""
        if self._token is None:
            with suppress(Unreachable, Unauthenticated, Closed):
                return self._use(work)
        return self._use(work)

    def send_at_once(self, proposal: api.Proposal) -> Committed | None:
        """For the event loop, since a hop to a thread would add to every call.

        After None it may have been stored all the same, so send it again with its key.
        """
        if (client := self._prompt) is not None and proposal.ByteSize() <= _HASTY_BYTES:
            with suppress(FednodeError):
                return client.send([proposal])[0]
            self._prompt = None
        return None

    def close(self) -> None:
        # Threads that were abandoned may be waiting for the directory, one after another.
        if self._turn.acquire(timeout=_CLOSE_SECONDS):
            try:
                for peer in filter(None, (self._opened, self._served)):
                    peer.close()
                self._opened = None
            finally:
                self._turn.release()

    def _use(self, work: Callable[[Peer], T]) -> T:
        with self._turn:
            if time.monotonic() >= self._held_until:
                self._release()
            if self._served is None and self._opened is None:
                self._reach()
            if (served := self._served) is None:
                return work(self._opened)  # type: ignore[arg-type]
        self._prompt, began = None, time.monotonic()
        try:
            result = work(served)
        except (Unreachable, Unauthenticated):
            with self._turn:
                if self._token is None and self._served is served:
                    self._served = None
                    served.close()
            raise
        if time.monotonic() - began < _HASTY_SECONDS / 2 and isinstance(served.endpoint, Remote):
            self._prompt = Client(_Hasty(served.endpoint))
        return result

    def _reach(self) -> None:
        # A proxy with a token never loads the server.
        from fednode.peer.directory import is_home_of_replicas
        from fednode.peer.directory_lock import COMMAND, BeingServed
        from fednode.peer.embedded import Embedded
        from fednode.peer.open import OpenPeer

        if is_home_of_replicas(self._directory):
            self._served = connect(self._directory)
            return
        try:
            self._opened = Peer(Embedded(OpenPeer(self._directory, COMMAND)))
        except BeingServed:
            self._served = connect(self._directory)
            return
        self._held_until = time.monotonic() + _HOLD_SECONDS
        timer = threading.Timer(_HOLD_SECONDS, self._expire, [self._opened])
        timer.daemon = True
        timer.start()

    def _expire(self, opened: Peer) -> None:
        with self._turn:
            if self._opened is opened:
                self._release()

    def _release(self) -> None:
        if (opened := self._opened) is not None:
            self._opened = None
            opened.close()
            time.sleep(_GAP_SECONDS)
