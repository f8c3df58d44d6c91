"""Writing bodies outside the database, and destroying them there.

Invariant: every object is named by a row before it is written, and is never written twice. So
nothing needs to list a bucket, and neither a crash nor a fenced peer leaves a value that an
erasure would miss. An object outlasts every snapshot in which a node points at it.
"""

from __future__ import annotations

import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate

from fednode.errors import FednodeError, InvalidInput
from fednode.store.blobs.objects import Objects
from fednode.store.blobs.shelves import Shelves
from fednode.store.schema import SHELF, STORE_ID
from fednode.store.tables.extents import BODIES, PACKS, Extent, announcement, top_of
from fednode.store.transaction import Transaction
from fednode.store.writer import Writer
from fednode.v1 import node_pb2 as pb

_log = logging.getLogger(__name__)


class Bodies:
    def __init__(self, writer: Writer, shelves: Shelves, threshold: int, shared: bool) -> None:
        self._writer = writer
        self._shelves = shelves
        self._shared = shared
        # A standby could not read this machine's folders, so only a named location will do.
        self._threshold = threshold if shelves.objects or not shared else None
        self._uploading: set[str] = set()

    def is_large(self, size: int) -> bool:
        return self._threshold is not None and size > self._threshold

    def check_cold(self) -> None:
        if self._shared and not self._shelves.cold:
            raise InvalidInput(
                "this peer has no cold storage",
                remedy="Set `cold` under [storage] in fednode.toml.",
            )

    @contextmanager
    def uploaded(self, bodies: Mapping[bytes, pb.Body]) -> Iterator[dict[bytes, Extent]]:
        """Both are by commitment. What no node points at when the block ends is destroyed."""
        data = {_name(commitment): body.SerializeToString() for commitment, body in bodies.items()}
        with self._written(BODIES, data):
            yield {one: Extent(_name(one), 0, len(data[_name(one)])) for one in bodies}

    @contextmanager
    def packed(self, bodies: Sequence[pb.Body]) -> Iterator[list[Extent]]:
        name, parts = _pack_name(), [body.SerializeToString() for body in bodies]
        starts = accumulate(map(len, parts), initial=0)
        with self._written(PACKS, {name: b"".join(parts)}):
            yield [Extent(name, at, len(part)) for at, part in zip(starts, parts, strict=False)]

    def sweep(self, outlast_snapshots: Callable[[], None]) -> None:
        """Destroys each discarded extent that no node points at. No erasure may run beside it."""
        failures: dict[str, FednodeError] = {}

        def for_each(work: Callable[[str, list[Extent]], object]) -> bool:
            """Whether a node had pointed at any for which it worked."""
            was_used = False
            for name, extents in self._discarded(is_due).items():
                try:
                    work(name, extents)
                    was_used |= extents != [announcement(name)]
                except FednodeError as error:
                    failures[name] = error
            return was_used

        def is_due(extent: Extent) -> bool:
            # Its commit may be durable, and then erased, before the upload's block has ended.
            is_arriving = extent.object in self._uploading and extent == announcement(extent.object)
            return not is_arriving and extent.object not in failures

        def destroy(name: str, extents: list[Extent]) -> None:
            # A peer that was fenced in the middle of an upload may yet finish it.
            lasting = self._shared and extents == [announcement(name)]
            self._destroy(name, extents, forget=not lasting)

        if for_each(self._vacate):
            outlast_snapshots()
        for_each(destroy)
        for error in failures.values():
            raise error

    def _discarded(self, wanted: Callable[[Extent], bool]) -> dict[str, list[Extent]]:
        def find(transaction: Transaction) -> dict[str, list[Extent]]:
            discarded = defaultdict(list)
            for extent in transaction.extents.discarded():
                if wanted(extent):
                    discarded[extent.object].append(extent)
            if discarded:
                # A commit that seemed to fail can turn up after a crash, until another follows it.
                transaction.meta.bump("sweeps")
            return discarded

        return self._writer.submit(find)

    def _vacate(self, name: str, extents: Sequence[Extent]) -> bool:
        """Moves what is still in use out of an object that has to go. False if it may stay."""
        in_use = self._writer.submit(lambda tables: tables.extents.starts_in(name))
        unused = [extent for extent in extents if extent.start not in in_use]
        if in_use and unused:
            self._repack(self._reached(top_of(name)), name, unused)
        return bool(unused)

    def _destroy(self, name: str, extents: Sequence[Extent], *, forget: bool = True) -> None:
        shelf = self._reached(top_of(name))
        if self._vacate(name, extents):
            shelf.delete(name)
        if forget:
            self._writer.submit(lambda tables: tables.extents.forget(extents))

    def _repack(self, shelf: Objects, name: str, unused: Sequence[Extent]) -> None:
        stored, new = shelf.get(name), _pack_name()
        if stored is not None:
            pack = bytearray(stored)
            for _, start, length in unused:
                pack[start : start + length] = bytes(length)
            with self._written(PACKS, {new: bytes(pack)}):
                self._writer.submit(lambda tables: tables.extents.rename(name, new))

    @contextmanager
    def _written(self, top: str, data: Mapping[str, bytes]) -> Iterator[None]:
        def announce(transaction: Transaction) -> None:
            transaction.meta.set(SHELF + top, "used")
            for name in data:
                transaction.extents.discard(announcement(name))

        shelf = self._reached(top)
        self._uploading.update(data)
        try:
            self._writer.submit(announce)
            for name, content in data.items():
                shelf.put(name, content)
            yield
        finally:
            try:
                for name, extents in self._discarded(lambda one: one.object in data).items():
                    # Any other discard is an erasure's, which does its own sweep.
                    if announcement(name) in extents:
                        self._destroy(name, [announcement(name)])
            except FednodeError as error:
                _log.warning("an unused object is not destroyed yet: %s", error)
            finally:
                self._uploading.difference_update(data)

    def _reached(self, top: str) -> Objects:
        used, store = self._writer.submit(
            lambda tables: (tables.meta.get(SHELF + top), tables.meta.get(STORE_ID))
        )
        if used:
            self._shelves.check_marked(top, store)
        else:
            self._shelves.mark(top, store)
        return self._shelves.at(top)


def _name(commitment: bytes) -> str:
    return f"{BODIES}{commitment[:1].hex()}/{commitment.hex()}"


def _pack_name() -> str:
    return PACKS + secrets.token_hex(16)
