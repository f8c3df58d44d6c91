"""Writing bodies outside the database, and destroying them there.

Invariant: every object is named by a row before it is written, as an extent or as a discard. So
nothing needs to list a bucket, and no crash leaves a value that an erasure would miss.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

from fednode.errors import FednodeError, InvalidInput
from fednode.store.extents import BODIES, PACKS, Extent
from fednode.store.shelves import Shelves
from fednode.store.tables import Transaction
from fednode.store.writer import Writer
from fednode.v1 import node_pb2 as pb

_log = logging.getLogger(__name__)


class Bodies:
    def __init__(self, writer: Writer, shelves: Shelves, threshold: int, shared: bool) -> None:
        self._writer = writer
        self._shelves = shelves
        # A standby could not read this machine's folders, so only a named location will do.
        self._threshold = threshold if shelves.objects or not shared else None
        self._has_cold = bool(shelves.cold) or not shared
        self._uploading: set[str] = set()
        self._sweeping = threading.Lock()

    def is_large(self, body: pb.Body) -> bool:
        return self._threshold is not None and body.ByteSize() > self._threshold

    def check_cold(self) -> None:
        if not self._has_cold:
            raise InvalidInput(
                "this peer has no cold storage",
                remedy="Set `cold` under [storage] in fednode.toml.",
            )

    @contextmanager
    def uploaded(self, bodies: Mapping[bytes, pb.Body]) -> Iterator[dict[bytes, Extent]]:
        """Both are by commitment. What no node points at when the block ends is destroyed."""
        data = {_name(commitment): body.SerializeToString() for commitment, body in bodies.items()}
        with self._written(data):
            yield {one: Extent(_name(one), 0, len(data[_name(one)])) for one in bodies}

    @contextmanager
    def packed(
        self, bodies: Sequence[pb.Body], random: Callable[[int], bytes]
    ) -> Iterator[list[Extent]]:
        name, parts = PACKS + random(16).hex(), [body.SerializeToString() for body in bodies]
        starts = accumulate(map(len, parts), initial=0)
        with self._written({name: b"".join(parts)}):
            yield [
                Extent(name, start, len(part)) for start, part in zip(starts, parts, strict=False)
            ]

    def sweep(self) -> None:
        """Destroys every discarded extent that no node points at."""
        with self._sweeping:
            discarded, in_use = self._writer.submit(self._doomed)
            for name, extents in discarded.items():
                self._destroy(name, extents, in_use[name])
                self._writer.submit(partial(_forget, extents, in_use[name]))

    def _doomed(
        self, transaction: Transaction
    ) -> tuple[dict[str, list[Extent]], dict[str, set[int]]]:
        discarded = defaultdict(list)
        for extent in transaction.extents.discarded():
            if extent.object not in self._uploading:
                discarded[extent.object].append(extent)
        if discarded:
            # A commit that seemed to fail can turn up after a crash, until another follows it.
            transaction.meta.bump("sweeps")
        return discarded, {name: transaction.extents.starts_in(name) for name in discarded}

    def _destroy(self, name: str, extents: Sequence[Extent], in_use: set[int]) -> None:
        shelf = self._shelves.of(name)
        unused = [extent for extent in extents if extent.start not in in_use]
        if not in_use:
            shelf.delete(name)
        elif unused and (stored := shelf.read(name)) is not None:
            pack = bytearray(stored)
            for _, start, length in unused:
                pack[start : start + length] = bytes(length)
            shelf.put(name, bytes(pack))

    @contextmanager
    def _written(self, data: Mapping[str, bytes]) -> Iterator[None]:
        def announce(transaction: Transaction) -> None:
            for name in data:
                transaction.extents.discard(Extent(name, 0, 0))

        self._uploading.update(data)
        try:
            self._writer.submit(announce)
            for name, content in data.items():
                self._shelves.of(name).put(name, content)
            yield
        finally:
            self._uploading.difference_update(data)
            self.tidy()

    def tidy(self) -> None:
        """A sweep whose failure fails nothing else: the discards wait for the next one."""
        try:
            self.sweep()
        except FednodeError as error:
            _log.warning("discarded bodies are not destroyed yet: %s", error)


def _name(commitment: bytes) -> str:
    return f"{BODIES}{commitment[:1].hex()}/{commitment.hex()}"


def _forget(extents: Sequence[Extent], in_use: set[int], transaction: Transaction) -> None:
    # If a node that shared one has let go of it since, it is for the next sweep.
    if transaction.extents.starts_in(extents[0].object) == in_use:
        transaction.extents.forget(extents)
