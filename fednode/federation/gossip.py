"""Push-pull gossip, digests first. An idle round is one short call, however many peers."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from fednode.errors import FednodeError
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

BUCKETS = 64
PARTNERS = 3
MAX_RUMOURS = 256
MAX_RUMOUR_BYTES = 2**20
# Beyond this many, what is left out is taken for missing, and comes again needlessly.
MAX_DIGESTS = 2**15


class Rumours:
    """What this peer offers, hashed so that two peers find their differences cheaply.

    Each topic has one rumour, known to others by a fingerprint of its bytes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: dict[str, int] = {}
        self._held: list[dict[int, rpc.Rumour]] = [{} for _ in range(BUCKETS)]
        self._sums = [0] * BUCKETS

    def put(self, topic: str, rumour: rpc.Rumour | None, named_by: bytes | None = None) -> None:
        with self._lock:
            if (old := self._topics.pop(topic, None)) is not None:
                del self._held[old % BUCKETS][old]
                self._sums[old % BUCKETS] ^= old
            if rumour is not None:
                content = topic.encode() + b"\0" + (named_by or rumour.SerializeToString())
                new = int.from_bytes(hashlib.sha256(content).digest()[:8], "big")
                self._topics[topic] = new
                self._held[new % BUCKETS][new] = rumour
                self._sums[new % BUCKETS] ^= new

    def buckets(self) -> bytes:
        with self._lock:
            return b"".join(total.to_bytes(8, "big") for total in self._sums)

    def summary(self) -> bytes:
        return hashlib.sha256(self.buckets()).digest()[:16]

    def differing(self, theirs: bytes) -> list[int]:
        ours = self.buckets()
        return [
            at for at in range(BUCKETS) if ours[at * 8 : at * 8 + 8] != theirs[at * 8 : at * 8 + 8]
        ]

    def within(self, buckets: Iterable[int]) -> dict[int, rpc.Rumour]:
        found: dict[int, rpc.Rumour] = {}
        with self._lock:
            for bucket in {bucket % BUCKETS for bucket in buckets}:
                found.update(self._held[bucket])
        return found


class Gossip:
    def __init__(
        self,
        rumours: Rumours,
        learn: Callable[[rpc.Rumour, str], None],
        contacts: Contacts,
        world: World,
    ) -> None:
        self._rumours = rumours
        self._learn = learn
        self._contacts = contacts
        self._world = world
        self._busy: set[str] = set()

    def round(self, others: Sequence[PartitionEntry]) -> None:
        """It waits for nobody, and leaves out a peer that is still busy with an earlier round."""
        drawn = self._world.rng.sample(others, min(len(others), 4 * PARTNERS))
        free = [
            one
            for one in drawn
            if one.prefix not in self._busy and self._contacts.is_due(one.prefix)
        ]
        self._busy.update(peer.prefix for peer in free[:PARTNERS])
        self._world.fan_out([partial(self._visit, peer) for peer in free[:PARTNERS]], lambda: True)

    def attempt(self, peer: PartitionEntry) -> None:
        self._contacts.troubles.attempt("gossip", peer.prefix, partial(self.exchange, peer))

    def _visit(self, peer: PartitionEntry) -> None:
        try:
            self.attempt(peer)
        finally:
            self._busy.discard(peer.prefix)

    def exchange(self, peer: PartitionEntry) -> None:
        """One replica could say that there is no news."""
        self._contacts.first_sound(peer, self._exchange, of_honest=True)

    def _exchange(self, peer: PartitionEntry) -> None:
        def call(request: rpc.GossipRequest) -> rpc.GossipResponse:
            return self._contacts.call(peer, request, rpc.GossipResponse)

        theirs = call(rpc.GossipRequest(summary=self._rumours.summary())).buckets
        if not theirs:
            return
        buckets = self._rumours.differing(theirs)
        offered = list(self._rumours.within(buckets))[:MAX_DIGESTS]
        reply = call(rpc.GossipRequest(buckets=buckets, digests=offered))
        self._learn_all(peer, reply.rumours)
        # What we have just replaced with something newer is not worth sending.
        current = self._rumours.within(buckets)
        if wanted := [current[one] for one in sorted(current.keys() & reply.wanted[:MAX_DIGESTS])]:
            call(rpc.GossipRequest(rumours=self._bounded(wanted)))

    def answer(self, caller: PartitionEntry, request: rpc.GossipRequest) -> rpc.GossipResponse:
        if request.summary:
            same = request.summary == self._rumours.summary()
            return rpc.GossipResponse(buckets=b"" if same else self._rumours.buckets())
        self._learn_all(caller, request.rumours)
        ours = self._rumours.within(request.buckets[:BUCKETS])
        theirs = set(request.digests[:MAX_DIGESTS])
        return rpc.GossipResponse(
            rumours=self._bounded(ours[digest] for digest in sorted(ours.keys() - theirs)),
            wanted=sorted(theirs - ours.keys()),
        )

    def _learn_all(self, source: PartitionEntry, rumours: Sequence[rpc.Rumour]) -> None:
        # Manifests first, and in order: what follows may be signed by a key that they bring.
        for rumour in sorted(rumours[:MAX_RUMOURS], key=_order):
            try:
                self._learn(rumour, source.name)
            except FednodeError as error:
                self._contacts.troubles.note("comparing anchors and manifests", source.name, error)

    def _bounded(self, rumours: Iterable[rpc.Rumour]) -> list[rpc.Rumour]:
        """A random few, so that those which the other side keeps dropping cannot block the rest."""
        pool = list(rumours)
        self._world.rng.shuffle(pool)
        # A version is of no use before those that precede it, so half the time they lead.
        if self._world.rng.random() < 0.5:
            pool.sort(key=_order)
        chosen: list[rpc.Rumour] = []
        held = 0
        for rumour in pool[:MAX_RUMOURS]:
            held += rumour.ByteSize()
            # One version of a manifest may be larger than the limit, and then travels alone.
            if chosen and held > MAX_RUMOUR_BYTES:
                break
            chosen.append(rumour)
        return chosen


def _order(rumour: rpc.Rumour) -> tuple[bool, int, bytes]:
    """A version's second line is `version N`."""
    line = b"".join(rumour.manifest[:100].split(b"\n")[1:2])
    return not rumour.manifest, len(line), line
