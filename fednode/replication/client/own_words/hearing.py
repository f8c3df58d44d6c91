"""Hearing each replica's whole answer apart from the others'."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from google.protobuf.message import Message

from fednode.errors import CutOff, FednodeError, Malformed
from fednode.replication.answers import error_in
from fednode.replication.client.polling import LONG_CALL_SECONDS, ReplicaLine, poll_each
from fednode.replication.client.quorum import ABSENCES, Quorum
from fednode.replication.client.votes import Votes, answer_of, pages_in
from fednode.rpc.methods import method_for
from fednode.v1 import replica_pb2 as wire

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_STRAGGLER_SECONDS = 1.0


class Hearing(Generic[T]):
    """`take` reads one replica's pages, in a thread of its own. Those still at it are cut off."""

    def __init__(
        self,
        quorum: Quorum,
        request: Message,
        take: Callable[[Iterator[bytes]], T],
        *,
        covers: int = 0,
        anchor: bytes = b"",
    ) -> None:
        self.heard: dict[ReplicaLine, T] = {}
        self.failed: dict[ReplicaLine, FednodeError] = {}
        self._quorum = quorum
        self._is_over = False
        self._refusals = Votes()
        packet = quorum.sign(method_for(request).name, request.SerializeToString())
        self._asked = wire.AskRequest(
            packet=packet.raw,
            manifest_version=quorum.manifest_version,
            covers=covers,
            anchor=anchor,
        )
        self._poll = poll_each(quorum.lines, lambda line: take(self._pages(line)))

    def until(self, is_enough: Callable[[], object], patience: float = _STRAGGLER_SECONDS) -> None:
        """Waits a little longer for the rest. Raises what f+1 replicas refuse it with."""
        try:
            for line, said in self._poll:
                self._quorum.check_open()
                if isinstance(said, FednodeError):
                    self._note_failure(line, said)
                else:
                    self.heard[line] = said
                if is_enough():
                    self._poll.patience = patience
        finally:
            self._is_over = True

    def until_a_quorum(self, patience: float = _STRAGGLER_SECONDS) -> list[T]:
        quorum = self._quorum
        self.until(
            lambda: len(self.heard) >= quorum.needed or len(self.failed) > quorum.liars, patience
        )
        if len(self.heard) < quorum.needed:
            raise self.shortfall()
        return list(self.heard.values())

    def shortfall(self) -> FednodeError:
        self._quorum.learn_roster()
        reasons = "".join(f"; {line.name}: {error!s:.200}" for line, error in self.failed.items())
        return self._quorum.away(f"too few gave an answer that holds{reasons}")

    def _note_failure(self, line: ReplicaLine, error: FednodeError) -> None:
        self.failed[line] = error
        if not isinstance(error, ABSENCES):
            self._refusals.add(line, error)
            if len(self._refusals.most) > self._quorum.liars:
                raise error_in(answer_of(self._refusals.most).failure)

    def _pages(self, line: ReplicaLine) -> Iterator[bytes]:
        answer = line.ask(self._asked, LONG_CALL_SECONDS).answer
        while True:
            yield from pages_in(answer)
            if not answer.cursor:
                return
            if self._is_over:
                raise CutOff("the others have answered")
            answer = line.more(answer.cursor)


def only(reply: type[M], pages: Iterator[bytes]) -> M:
    if (page := next(pages, None)) is None:
        raise Malformed("its answer is empty")
    return reply.FromString(page)
