"""What this peer offers to gossip, hashed so that two peers find their differences cheaply."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable

from fednode.v1 import peer_pb2 as rpc

BUCKETS = 64


class Rumours:
    """Each topic holds one rumour, known to others by a fingerprint of its bytes."""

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
