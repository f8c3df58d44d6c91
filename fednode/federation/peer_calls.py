"""Calls to other peers, and what they show of who is in reach."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from google.protobuf.message import Message

from fednode.errors import FednodeError, NoAnswer, UnpinnedCertificate
from fednode.federation.background_errors import Troubles
from fednode.federation.environment import M, World
from fednode.graph.times import SECOND
from fednode.trust.manifest import PartitionEntry

_FIRST_PAUSE = SECOND // 4
_LONGEST_PAUSE = 8 * SECOND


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

    def call(
        self, peer: PartitionEntry, request: Message, reply: type[M], seconds: float | None = None
    ) -> M:
        world = self._world
        with self.recording(peer.prefix):
            return world.transport.call(peer, request, reply, seconds or world.call_deadline)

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
