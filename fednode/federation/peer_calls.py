"""Calls to other peers, and what they show of who is in reach."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message

from fednode.errors import FednodeError, NoAnswer, UnpinnedCertificate
from fednode.federation.background_errors import Troubles
from fednode.federation.environment import M, World
from fednode.graph.times import SECOND
from fednode.trust.manifest import PartitionEntry

T = TypeVar("T")

_FIRST_PAUSE = SECOND // 4
_LONGEST_PAUSE = 8 * SECOND
# A replica that took this long is asked last for a while.
_SLOW, _SHUNNED_FOR = SECOND, 60 * SECOND


@dataclass(frozen=True)
class Contact:
    time: int
    # How many calls in a row have had no answer, and why the last had none.
    failures: int = 0
    reason: str = ""
    pause: int = 0


class Contacts:
    def __init__(self, world: World) -> None:
        self._world = world
        self.troubles = Troubles(world.clock)
        self._last: dict[str, Contact] = {}
        self._slow_at: dict[str, int] = {}

    def call(
        self, peer: PartitionEntry, request: Message, reply: type[M], seconds: float | None = None
    ) -> M:
        """Of one server. A replicated partition is asked through `first_sound`."""
        world = self._world
        with self.recording(peer.name):
            return world.transport.call(peer, request, reply, seconds or world.call_deadline)

    def first_sound(
        self, peer: PartitionEntry, ask: Callable[[PartitionEntry], T], *, of_honest: bool = False
    ) -> T:
        """`ask` calls one server and checks its answer. Only a quorum's errors are the peer's.

        For an answer that carries no proof, `of_honest` goes on until f+1 have been sound.
        """
        if not peer.replicas:
            return ask(peer)
        servers, errors = list(peer.servers), []
        wanted = 1 + (peer.lying_replicas if of_honest else 0)
        # A favourite could answer soundly, but with as little and as late as it may.
        self._world.rng.shuffle(servers)
        servers.sort(key=lambda one: (not self.is_due(one.name), self._was_slow(one.name)))
        with self.recording(peer.prefix):
            for server in servers:
                try:
                    answer = self._timed(ask, server)
                except FednodeError as error:
                    errors.append(error)
                    continue
                if not (wanted := wanted - 1):
                    return answer
            raise _of_a_quorum(peer, errors)

    def _timed(self, ask: Callable[[PartitionEntry], T], server: PartitionEntry) -> T:
        began = self._world.clock()
        try:
            return ask(server)
        finally:
            if self._world.clock() - began > _SLOW:
                self._slow_at[server.name] = self._world.clock()

    def _was_slow(self, name: str) -> bool:
        return 0 <= self._world.clock() - self._slow_at.get(name, -_SHUNNED_FOR) < _SHUNNED_FOR

    @contextmanager
    def recording(self, name: str, *, any_error: bool = False) -> Iterator[None]:
        """A peer that answers with an error is in reach, unless `any_error` counts that too."""
        try:
            yield
        except FednodeError as error:
            failed = any_error or isinstance(error, NoAnswer | UnpinnedCertificate)
            failures = self._last.get(name, Contact(0)).failures + 1 if failed else 0
            reason = str(error) if failed else ""
            self._last[name] = Contact(self._world.clock(), failures, reason, self._pause(failures))
            raise
        self._last[name] = Contact(self._world.clock())

    def last(self, prefix: str) -> Contact | None:
        return self._last.get(prefix)

    def is_due(self, prefix: str) -> bool:
        """Background work leaves a silent peer alone, for a pause that doubles."""
        last = self._last.get(prefix)
        return last is None or not 0 <= self._world.clock() - last.time < last.pause

    def _pause(self, failures: int) -> int:
        """With jitter, so that a peer which comes back is not called by all at once."""
        if not failures:
            return 0
        longest = min(_FIRST_PAUSE << min(failures - 1, 16), _LONGEST_PAUSE)
        return self._world.rng.randint(longest * 3 // 4, longest)


def _of_a_quorum(peer: PartitionEntry, errors: list[FednodeError]) -> FednodeError:
    """Fewer may be one liar, and others that have not caught up."""
    final = [one for one in errors if not (one.retryable or isinstance(one, UnpinnedCertificate))]
    commonest = max(errors, key=lambda one: sum(other.code == one.code for other in errors))
    if len(final) >= peer.log_key.needed:
        return commonest
    return NoAnswer(f"too few replicas of {peer.prefix} gave a sound answer: {commonest}")
