"""The packets that a replica holds: those that wait for a block, and those that have one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from fednode.errors import Overloaded
from fednode.replication.ordering.spool import Spool
from fednode.replication.packets import SignedPacket

MOST_A_BLOCK = 1024
MOST_BLOCK_BYTES = 256 * 2**20

_USUAL_BLOCK_BYTES = 16 * 2**20
_MOST_WAITING, _MOST_WAITING_BYTES = 8192, 512 * 2**20
# Its client sends it again for as long as it cares.
_WAITING_SECONDS = 10.0
_REMEMBERED_IDS = 65_536


class PacketPool:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.on_waiting: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        # With the time at which each is dropped.
        self._waiting: dict[bytes, tuple[SignedPacket, float]] = {}
        # As they came, which spares reading them and checking their signatures again.
        self._at_hand: dict[bytes, SignedPacket] = {}
        # With the height of each one's block.
        self._listed: dict[bytes, int] = {}

    def add(self, packet: SignedPacket) -> None:
        with self._lock:
            if packet.id in self._listed:
                return
            held = sum(len(one.raw) for one, _ in self._waiting.values())
            if packet.id not in self._waiting and (
                len(self._waiting) >= _MOST_WAITING or held > _MOST_WAITING_BYTES
            ):
                raise Overloaded(f"{len(self._waiting):,} requests already wait for a block")
            self._waiting[packet.id] = packet, time.monotonic() + _WAITING_SECONDS
        self.on_waiting()

    def height_of(self, id: bytes) -> int:
        """0 if no recent block lists it."""
        return self._listed.get(id, 0)

    def for_block(self) -> list[bytes]:
        """The ids of the oldest that wait."""
        ids: list[bytes] = []
        size, now = 0, time.monotonic()
        with self._lock:
            self._waiting = {id: one for id, one in self._waiting.items() if one[1] > now}
            for id, (packet, _) in self._waiting.items():
                size += len(packet.raw)
                if ids and (size > _USUAL_BLOCK_BYTES or len(ids) >= MOST_A_BLOCK):
                    break
                ids.append(id)
        return ids

    def list_in(self, height: int, ids: Sequence[bytes]) -> None:
        """For a decided block, on which this replica may not have voted."""
        with self._lock:
            taken = [self._waiting.pop(id)[0] for id in ids if id in self._waiting]
            if len(self._at_hand) < _MOST_WAITING:
                self._at_hand |= {one.id: one for one in taken if len(one.raw) < 2**16}
            self._listed |= dict.fromkeys(ids, height)
            while len(self._listed) > _REMEMBERED_IDS:
                del self._listed[next(iter(self._listed))]
            # Under the lock, so that none is ever in neither place.
            self.spool.keep(taken, height)

    def get(self, id: bytes) -> SignedPacket | None:
        with self._lock:
            if id in self._waiting:
                return self._waiting[id][0]
            return self._at_hand.get(id) or self.spool.get(id)

    def forget(self, ids: Iterable[bytes]) -> None:
        with self._lock:
            for id in ids:
                self._at_hand.pop(id, None)
