"""Answers in which honest replicas may differ, since each hears from other members itself."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.errors import FednodeError
from fednode.replication.answers import failure_of
from fednode.replication.client.quorum import LONG_CALL_SECONDS, Quorum
from fednode.replication.client.votes import Votes
from fednode.v1 import replica_pb2 as wire

_TRIES = 5


def own_word(quorum: Quorum, method: str, request: bytes) -> Iterator[bytes]:
    """One that f+1 replicas give, so that an honest one is among them."""
    for _ in range(_TRIES):
        votes = Votes()
        for line, said in quorum.ask_each(quorum.sign(method, request), LONG_CALL_SECONDS):
            if isinstance(said, FednodeError):
                votes.add(line, wire.Answer(failure=failure_of(said)))
            else:
                votes.add(line, said.answer)
            if len(votes.most) > quorum.liars:
                return quorum.pages(votes.most)
    raise quorum.away("their answers differ")
