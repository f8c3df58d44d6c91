"""The thread that takes decided blocks in order, finds their packets, and has them carried out."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count

from fednode.errors import FednodeError
from fednode.replication.execution.blocks import ERASED_AT, BlockResult, Blocks
from fednode.replication.execution.results import Results
from fednode.replication.execution.store import HEIGHT
from fednode.replication.ordering.chain import Chain, Fetch, OrderedBlock
from fednode.replication.ordering.pool import MOST_BLOCK_BYTES, PacketPool
from fednode.replication.packets import SignedPacket

_PAUSE_SECONDS = 0.25
_TRIES = 3
_SAVE_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Executor:
    def __init__(self, blocks: Blocks, chain: Chain, pool: PacketPool, fetch: Fetch) -> None:
        self._blocks, self._chain, self._pool, self._fetch = blocks, chain, pool, fetch
        self._store = blocks.store
        self.results = Results()
        # Each is told of a block once it is durable, and before any of its answers leaves.
        self.listeners: list[Callable[[BlockResult], None]] = []
        # Is notified after each block.
        self.progressed = threading.Condition()
        with self._store.reading() as tables:
            stored = tables.meta.get(HEIGHT)
            pool.spool.destroy_through(int(tables.meta.get(ERASED_AT) or 0))
        # Without it, the store must be rebuilt before any block can be carried out.
        self.has_state = stored is not None
        self.height = int(stored or 0)
        # Since when it has lacked a packet of the next block, by `time.monotonic`.
        self.lacks_since: float | None = None
        # Why the next block cannot be carried out, if it cannot.
        self.problem = ""
        self._saved = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fednode-blocks", daemon=True)

    def start(self) -> None:
        if self.has_state:
            self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        with self._chain.changed:
            self._chain.changed.notify_all()
        if self._thread.is_alive():
            self._thread.join()
        self.results.release()

    def disown_state(self) -> None:
        """For a store that has diverged. Nothing more is carried out or answered from it."""
        self.has_state = False
        self.close()

    def wait_until(self, holds: Callable[[], bool], seconds: float) -> bool:
        with self.progressed:
            return self.progressed.wait_for(holds, seconds)

    def _run(self) -> None:
        chain = self._chain
        # Opening the store does not wait for a reader that keeps erased bytes.
        self._persist(lambda _: self._store.scrub())
        while True:
            with chain.changed:
                chain.changed.wait_for(lambda: chain.decided or self._stopping.is_set())
                if self._stopping.is_set():
                    return
                block = chain.decided.popleft()
            if block.height > self.height and not self._finish(block):
                return
            self._pool.forget(block.ids)
            if time.monotonic() - self._saved > _SAVE_SECONDS:
                self._saved = time.monotonic()
                self._persist(lambda _, state=block.state: chain.start_from(state))  # type: ignore[misc]

    def _finish(self, block: OrderedBlock) -> bool:
        done: list[BlockResult] = []

        def carry_out(tries: int) -> None:
            if (packets := self._packets_of(block)) is not None:
                done.append(self._blocks.carry_out(block, packets, is_last_try=tries >= _TRIES))

        if not (self._persist(carry_out) and done):
            return False
        (result,) = done
        # Before any answer, which a client takes to mean that these files are clean.
        if result.has_erased and not self._persist(lambda _: self._destroy_through(block.height)):
            return False
        for listener in self.listeners:
            if not self._persist(lambda _, tell=listener: tell(result)):  # type: ignore[misc]
                return False
        with self.progressed:
            self.height = block.height
            self.progressed.notify_all()
        for id, answer in result.answers.items():
            # Any other answer may hold a value that a later packet of the block erased.
            self.results.give(id, answer, keeps=not result.has_erased or id in result.erasures)
        return self._persist(lambda _: self._open_views(result))

    def _open_views(self, result: BlockResult) -> None:
        for packet in result.reads:
            self.results.give_views(packet.id, partial(self._store.new_view, result.time))

    def _destroy_through(self, height: int) -> None:
        self.results.forget()
        self._pool.spool.destroy_through(height)
        self._store.scrub()

    def _packets_of(self, block: OrderedBlock) -> list[SignedPacket] | None:
        """None only if the replica stops first."""
        held = {id: self._pool.get(id) for id in block.ids}
        while missing := [id for id, packet in held.items() if packet is None]:
            fetched = self._fetch(missing, MOST_BLOCK_BYTES)
            self._pool.spool.keep(fetched, block.height)
            held |= {one.id: one for one in fetched}
            if not fetched:
                self.lacks_since = self.lacks_since or time.monotonic()
                if self._stopping.wait(_PAUSE_SECONDS):
                    return None
        self.lacks_since = None
        return list(filter(None, held.values()))

    def _persist(self, work: Callable[[int], None]) -> bool:
        """Until it succeeds, since no later block may overtake it. False if the replica stops."""
        for tries in count(1):
            try:
                work(tries)
            except Exception as error:
                if self.problem != str(error):
                    is_known = isinstance(error, FednodeError | OSError)
                    _log.error("a block must wait: %s", error, exc_info=not is_known)
                self.problem = str(error)
                if self._stopping.wait(_PAUSE_SECONDS):
                    break
            else:
                self.problem = ""
                return True
        return False
