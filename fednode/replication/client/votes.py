"""Counting replicas' answers that say the same."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from fednode.errors import FednodeError
from fednode.replication.answers import error_in, failure_of
from fednode.replication.client.polling import ReplicaLine
from fednode.v1 import replica_pb2 as wire

Backers = dict[ReplicaLine, wire.Answer]


class Votes:
    def __init__(self) -> None:
        self._by_meaning: dict[Hashable, Backers] = defaultdict(dict)

    def add(self, line: ReplicaLine, said: wire.Answer | FednodeError) -> None:
        """Errors count by their codes, since a message may name the replica that gave it."""
        answer = said if isinstance(said, wire.Answer) else wire.Answer(failure=failure_of(said))
        failure = answer.failure
        error = answer.HasField("failure"), failure.code, failure.cause, failure.item
        meaning = tuple(answer.pages), error, answer.height, bool(answer.cursor)
        self._by_meaning[meaning][line] = answer

    def __len__(self) -> int:
        return sum(map(len, self._by_meaning.values()))

    @property
    def voters(self) -> set[str]:
        return {line.name for backers in self._by_meaning.values() for line in backers}

    @property
    def most(self) -> Backers:
        return max(self._by_meaning.values(), key=len, default={})


def answer_of(backers: Backers) -> wire.Answer:
    """With the wording that most of them gave."""
    wordings = Counter(one.failure.SerializeToString() for one in backers.values())
    return max(backers.values(), key=lambda one: wordings[one.failure.SerializeToString()])


def pages_in(answer: wire.Answer) -> Iterable[bytes]:
    yield from answer.pages
    if answer.HasField("failure"):
        raise error_in(answer.failure)
