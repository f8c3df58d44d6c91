"""Hands a new manifest to the peers that gossip can no longer bring it to.

Once two peers disagree about a certificate, neither can call the other. So whichever joins first
makes one last call as both were listed before. It sends nothing but the signed versions.
"""

from __future__ import annotations

from contextlib import closing
from functools import partial

from fednode.federation.environment import World
from fednode.federation.transport import GrpcTransport
from fednode.trust.federation import Federation
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

# Gossip carries it on from these.
_MOST_TOLD = 32
_SECONDS = 2.0


def cut_off(prefix: str, before: Federation, after: Federation) -> list[PartitionEntry]:
    """The other peers, as they were listed, whose link to this one the change breaks."""
    staying = [
        (old, new)
        for old in before.current.partitions.values()
        if (new := after.entry(old.prefix)) is not None
    ]
    changed = {old.prefix for old, new in staying if old.certificate != new.certificate}
    moved = {old.prefix for old, new in staying if old.peer_address != new.peer_address}
    return [
        old
        for old, _ in staying
        if old.prefix != prefix and (prefix in changed or old.prefix in changed | moved)
    ]


def give_notice(
    peers: list[PartitionEntry], notes: list[bytes], identity: tuple[bytes, bytes], world: World
) -> None:
    """A peer that does not answer must be given the file by its operator."""
    request = rpc.GossipRequest(rumours=[rpc.Rumour(manifest=note) for note in notes])
    with closing(GrpcTransport(lambda: identity)) as transport:

        def tell(peer: PartitionEntry) -> None:
            transport.call(peer, request, rpc.GossipResponse, _SECONDS)

        chosen = world.rng.sample(peers, min(len(peers), _MOST_TOLD))
        world.fan_out([partial(tell, peer) for peer in chosen])
