"""Hands a new manifest to the peers that gossip can no longer bring it to.

Once two peers disagree about a certificate, neither can call the other. So whichever joins first
calls as both were listed before, for some minutes. It sends nothing but the signed versions.
"""

from __future__ import annotations

import threading
import time
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from fednode.errors import Closed, FednodeError
from fednode.federation.environment import World
from fednode.federation.transport import GrpcTransport
from fednode.trust.federation import Federation
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

# Gossip carries it on from these.
_MOST_TOLD = 32
_SECONDS = 2.0
_PATIENCE_SECONDS = 600.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0


class Listings(NamedTuple):
    """One peer, before the change and after it."""

    old: PartitionEntry
    new: PartitionEntry


def cut_off(prefix: str, before: Federation, after: Federation) -> list[Listings]:
    """The other peers whose link to this one the change breaks."""
    listed = {server.name: server for server in after.servers}
    staying = [Listings(old, listed[old.name]) for old in before.servers if old.name in listed]
    changed = {old.name for old, new in staying if old.certificate != new.certificate}
    moved = {old.name for old, new in staying if old.peer_address != new.peer_address}
    return [
        Listings(old, new)
        for old, new in staying
        if old.prefix != prefix and (prefix in changed or old.name in changed | moved)
    ]


def give_notice(
    peers: list[Listings], notes: list[bytes], identity: tuple[bytes, bytes], world: World
) -> None:
    """Waits for the first try only. A peer that never answers must be given the file."""
    request = rpc.GossipRequest(rumours=[rpc.Rumour(manifest=note) for note in notes])
    untold = world.rng.sample(peers, min(len(peers), _MOST_TOLD))

    def tell(transport: GrpcTransport, peer: Listings) -> None:
        try:
            transport.call(peer.old, request, rpc.GossipResponse, _SECONDS)
        except FednodeError:
            # It may have joined meanwhile.
            world.transport.call(peer.new, request, rpc.GossipResponse, _SECONDS)
        untold.remove(peer)

    def tell_all() -> None:
        with closing(GrpcTransport(lambda: identity)) as transport:
            world.fan_out([partial(tell, transport, peer) for peer in untold])

    def keep_trying() -> None:
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
        with suppress(Closed):
            while untold and time.monotonic() < deadline:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                tell_all()

    tell_all()
    if untold:
        threading.Thread(target=keep_trying, name="fednode-notice", daemon=True).start()
