"""Fetching a snapshot from three others, of which the first lies."""

import hashlib
import io
from types import SimpleNamespace

import pytest

from fednode.errors import ReplicasAway, Unreachable
from fednode.replication.rebuilding.download import Download
from fednode.v1 import replica_pb2 as wire

STATE = b"the state"
TRUE = wire.DescribeSnapshotResponse(
    height=7, size=len(STATE), digest=hashlib.sha256(STATE).digest()
)
LIAR = "replica-1"


class Others:
    def __init__(self, liar_says=TRUE, liar_sends=STATE, others_send=STATE):
        self.others = [SimpleNamespace(replica=f"replica-{number}") for number in (1, 2, 3)]
        self._liar_says, self._liar_sends, self._others_send = liar_says, liar_sends, others_send
        self.sources, self._rounds = [], 0

    def with_each(self, work):
        self._rounds += 1
        assert self._rounds < 10, "it goes on asking"
        for one in self.others:
            work(one)

    def call(self, other, request, reply, seconds):
        if reply is wire.DescribeSnapshotResponse:
            return self._liar_says if other.replica == LIAR else TRUE
        if not request.offset:
            self.sources.append(other.replica)
        data = self._liar_sends if other.replica == LIAR else self._others_send
        if data is None:
            raise Unreachable("the link broke")
        return reply(data=data)

    def fetch(self):
        own, file = SimpleNamespace(siblings=self, send=lambda *_: None), io.BytesIO()
        return Download(own).fetch(1, file), file.getvalue()


@pytest.mark.parametrize("sent", [STATE.upper(), STATE + b"!", b""])
def test_only_the_attested_bytes_are_taken(sent):
    attempts = [Others(liar_sends=sent) for _ in range(100)]
    assert {one.fetch() for one in attempts} == {(7, STATE)}
    assert any(LIAR in one.sources for one in attempts)


def test_no_source_is_always_the_first():
    attempts = [Others() for _ in range(100)]
    assert {one.fetch() for one in attempts} == {(7, STATE)}
    assert len({one.sources[0] for one in attempts}) == 3


def test_a_liar_that_is_never_ready_does_not_hold_up_the_next_attempt():
    with pytest.raises(ReplicasAway, match="no replica sent"):
        Others(liar_says=wire.DescribeSnapshotResponse(), others_send=None).fetch()
