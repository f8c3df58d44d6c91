from contextlib import ExitStack, closing

import pytest

from fednode.daemon.local import LocalFederation
from fednode.errors import NoAnswer
from fednode.federation.service import PeerService
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.embedded import Embedded
from fednode.peer.open import OpenPeer
from fednode.rpc.methods import method_for
from fednode.sdk.peer import Peer
from tests.support.peers import BANK, NOTARY, VENDOR


class Network:
    """Three real peers in this process. Rounds run when a test says, and calls can be altered."""

    def __init__(self, root, stack):
        self.files = LocalFederation(root, [BANK, VENDOR, NOTARY])
        self.members, self.peers = {}, {}
        # Pairs of caller and callee that cannot talk.
        self.cut = set()
        self.alter = lambda reply: None
        self.calls = []
        for prefix in (BANK, VENDOR, NOTARY):
            opened = stack.enter_context(closing(OpenPeer(self.files[prefix], EMBEDDED)))
            opened.coordinator.world.transport.call = self._line_from(
                opened.coordinator.partition.entry
            )
            _finish_every_task(opened.coordinator.world)
            self.members[prefix], self.peers[prefix] = opened.coordinator, Peer(Embedded(opened))
        self.bank, self.vendor, self.notary = self.peers.values()

    def _line_from(self, caller):
        def call(peer, request, _reply, _seconds):
            if (caller.prefix, peer.prefix) in self.cut:
                raise NoAnswer(f"{peer.prefix} cannot be reached")
            self.calls.append(request)
            service = PeerService(self.members[peer.prefix])
            reply = service.dispatch(method_for(request), caller, request)
            self.alter(reply)
            return reply

        return call


def _finish_every_task(world):
    """So that a round is over when it returns."""
    fan_out = world.fan_out
    object.__setattr__(world, "fan_out", lambda tasks, _enough=None: fan_out(tasks))


@pytest.fixture
def net(tmp_path):
    with ExitStack() as stack:
        yield Network(tmp_path, stack)
