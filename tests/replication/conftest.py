"""Replicas that are open in this process, with no engine: a test gives them their blocks."""

import time
from contextlib import ExitStack, closing

import pytest

from fednode.peer.directory import PeerDirectory
from fednode.replication.layout import lay_out
from fednode.replication.ordering.chain import OrderedBlock
from fednode.replication.packets import SignedPacket, key_of_token
from fednode.replication.replica import OpenReplica
from fednode.rpc.credentials import OWNER_TOKEN, AccessToken, read_credential
from fednode.v1 import replica_pb2 as wire
from tests.support.peers import BANK
from tests.support.replicas import need_engine


class Unserved:
    def __init__(self, home, stack):
        self.folders = [one.path for one in lay_out(home, BANK)]
        self._key = key_of_token(read_credential(home / OWNER_TOKEN, AccessToken).secret)
        self._stack, self._height = stack, 0

    def open(self, number):
        replica = OpenReplica(PeerDirectory.load(self.folders[number]))
        return self._stack.enter_context(closing(replica))

    def packet(self, request):
        method = request.DESCRIPTOR.name.removesuffix("Request")
        content = wire.Packet(method=method, request=request.SerializeToString())
        return SignedPacket.sign(content, BANK, self._key)

    def block(self, packets, later=0):
        self._height += 1
        ids, now = tuple(one.id for one in packets), time.time_ns() // 1000
        return OrderedBlock(self._height, ids, now + later, None)

    def carry_out(self, replicas, *packets, later=0):
        block = self.block(packets, later)
        for replica in replicas:
            replica.pool.spool.keep(packets, block.height)
            assert replica.executor._finish(block)


@pytest.fixture
def unserved(tmp_path):
    need_engine()
    with ExitStack() as stack:
        yield Unserved(tmp_path / "home", stack)
