"""The packets that a replica holds: those that wait for a block, and those that have one."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fednode.errors import Overloaded
from fednode.replication.ordering.spool import Spool
from fednode.replication.packets import SignedPacket

MOST_A_BLOCK = 1024
MOST_BLOCK_BYTES = 256 * 2**20

_USUAL_BLOCK_BYTES = 16 * 2**20
_MOST_WAITING, _MOST_WAITING_BYTES = 8192, 512 * 2**20
# For each other replica, apart from the clients' room, which a liar could otherwise fill.
_MOST_OFFERED, _MOST_OFFERED_BYTES = 1024, 32 * 2**20
# Its client sends it again for as long as it cares.
_WAITING_SECONDS = 10.0
_REMEMBERED_IDS = 65_536

_log = logging.getLogger(__name__)


class _Waiting(NamedTuple):
    packet: SignedPacket
    offered_by: str
    # By `time.monotonic`.
    dropped_at: float


class PacketPool:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.on_waiting: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._waiting: dict[bytes, _Waiting] = {}
        # Of those, by who offered them.
        self._counts, self._sizes = Counter[str](), Counter[str]()
        # As they came, which spares reading them and checking their signatures again.
        self._at_hand: dict[bytes, SignedPacket] = {}
        # With the height of each one's block.
        self._listed: OrderedDict[bytes, int] = OrderedDict()

    def add(self, packet: SignedPacket, offered_by: str = "") -> None:
        """A client's or this replica's own, unless another replica is named."""
        most, most_bytes = _MOST_WAITING, _MOST_WAITING_BYTES
        if offered_by:
            most, most_bytes = _MOST_OFFERED, _MOST_OFFERED_BYTES
        with self._lock:
            if packet.id in self._listed:
                return
            if known := self._waiting.get(packet.id):
                offered_by = known.offered_by
            elif (count := self._counts[offered_by]) >= most or self._sizes[
                offered_by
            ] > most_bytes:
                raise Overloaded(f"{count:,} requests already wait for a block")
            else:
                self._counts[offered_by] += 1
                self._sizes[offered_by] += len(packet.raw)
            dropped_at = time.monotonic() + _WAITING_SECONDS
            self._waiting[packet.id] = _Waiting(packet, offered_by, dropped_at)
        self.on_waiting()

    def height_of(self, id: bytes) -> int:
        """0 if no recent block lists it."""
        return self._listed.get(id, 0)

    def for_block(self) -> list[bytes]:
        """The ids of the oldest that wait."""
        ids: list[bytes] = []
        size, now = 0, time.monotonic()
        with self._lock:
            for id in [id for id, one in self._waiting.items() if one.dropped_at <= now]:
                self._take(id)
            for id, one in self._waiting.items():
                size += len(one.packet.raw)
                if ids and (size > _USUAL_BLOCK_BYTES or len(ids) >= MOST_A_BLOCK):
                    break
                ids.append(id)
        return ids

    def list_in(self, height: int, ids: Sequence[bytes]) -> None:
        """For a decided block, on which this replica may not have voted."""
        with self._lock:
            taken = [self._take(id) for id in ids if id in self._waiting]
            if len(self._at_hand) < _MOST_WAITING:
                self._at_hand |= {one.id: one for one in taken if len(one.raw) < 2**16}
            self._listed |= dict.fromkeys(ids, height)
            while len(self._listed) > _REMEMBERED_IDS:
                self._listed.popitem(last=False)
            # Under the lock, so that none is ever in neither place.
            try:
                self.spool.keep(taken, height)
            except OSError as error:
                _log.warning(
                    "the packets of block %d are left to those who voted: %s", height, error
                )

    def get(self, id: bytes) -> SignedPacket | None:
        with self._lock:
            if id in self._waiting:
                return self._waiting[id].packet
            return self._at_hand.get(id) or self.spool.get(id)

    def forget(self, ids: Iterable[bytes]) -> None:
        with self._lock:
            for id in ids:
                self._at_hand.pop(id, None)

    def _take(self, id: bytes) -> SignedPacket:
        packet, offered_by, _ = self._waiting.pop(id)
        self._counts[offered_by] -= 1
        self._sizes[offered_by] -= len(packet.raw)
        return packet
