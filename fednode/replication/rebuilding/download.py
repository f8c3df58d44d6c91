"""Asking the other replicas for a snapshot, and fetching the one that f+1 of them attest."""

from __future__ import annotations

import hashlib
import logging
import os
import random
import time
from collections import Counter
from contextlib import suppress
from typing import IO, NamedTuple

from fednode.errors import CutOff, FednodeError, ReplicasAway, Untrusted
from fednode.replication.own_requests import OwnRequests
from fednode.replication.rebuilding.snapshots import NAME_BYTES, SNAPSHOT
from fednode.replication.rebuilding.state import CHUNK_BYTES
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import replica_pb2 as wire

# For the request to get a block, and for that to be carried out.
_ORDER_SECONDS = 15.0
_DESCRIBE_SECONDS, _CHUNK_SECONDS = 3.0, 15.0
_PAUSE_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Attested(NamedTuple):
    height: int
    size: int
    digest: bytes


class Download:
    def __init__(self, own: OwnRequests) -> None:
        self._own, self._siblings = own, own.siblings
        # By replica. Those that have failed are tried last, so a slow liar holds up one attempt.
        self._failures = Counter[str]()

    def fetch(self, liars: int, file: IO[bytes]) -> int:
        """Fills the file, and returns the snapshot's height. After a failure, call it again."""
        name, began, tried = os.urandom(NAME_BYTES), time.monotonic(), set[str]()
        self._own.send(SNAPSHOT, name)
        while True:
            said, pending = self._ask(name, time.monotonic() < began + _ORDER_SECONDS)
            attested, count = Counter(said.values()).most_common(1)[0] if said else (None, 0)
            sources = [
                one
                for one in self._siblings.others
                if count > liars and said.get(one.replica) == attested and one.replica not in tried
            ]
            if attested and sources:
                # A favourite could send the truth, but always too slowly to be caught up from.
                random.shuffle(sources)
                source = min(sources, key=lambda one: self._failures[one.replica])
                tried.add(source.replica)
                if self._try_source(source, name, attested, file):
                    return attested.height
            elif tried:
                # Waiting for one more would let a liar say "not yet" for as long as it likes.
                raise ReplicasAway("no replica sent the snapshot that they had attested")
            elif pending and count + pending > liars:
                time.sleep(_PAUSE_SECONDS)
            else:
                raise ReplicasAway(
                    f"a snapshot needs {liars + 1} replicas to attest the same, and has {count}"
                )

    def _ask(self, name: bytes, is_early: bool) -> tuple[dict[str, Attested], int]:
        """What each attests, and how many more may yet."""
        said: dict[str, Attested] = {}
        pending: list[str] = []

        def ask(other: PartitionEntry) -> None:
            request, shape = wire.DescribeSnapshotRequest(name=name), wire.DescribeSnapshotResponse
            try:
                given = self._siblings.call(other, request, shape, _DESCRIBE_SECONDS)
            except FednodeError as error:
                if is_early and not isinstance(error, CutOff):
                    pending.append(other.replica)
                return
            if given.digest:
                said[other.replica] = Attested(given.height, given.size, given.digest)
            else:
                pending.append(other.replica)

        self._siblings.with_each(ask)
        return said, len(pending)

    def _try_source(
        self, source: PartitionEntry, name: bytes, attested: Attested, file: IO[bytes]
    ) -> bool:
        file.seek(0)
        file.truncate()
        digest = hashlib.sha256()
        try:
            for offset in range(0, attested.size, CHUNK_BYTES):
                chunk = self._chunk_at(source, name, offset)
                if len(chunk) != min(CHUNK_BYTES, attested.size - offset):
                    raise Untrusted("it has another size than was attested")
                digest.update(chunk)
                file.write(chunk)
            if digest.digest() != attested.digest:
                raise Untrusted("it has another digest than was attested")
        except FednodeError as error:
            _log.warning("the snapshot from %s is of no use: %s", source.replica, error)
            self._failures[source.replica] += 1
            return False
        # Asking past the end lets the source close it.
        with suppress(FednodeError):
            self._chunk_at(source, name, attested.size)
        return True

    def _chunk_at(self, source: PartitionEntry, name: bytes, offset: int) -> bytes:
        request = wire.FetchSnapshotRequest(name=name, offset=offset)
        return self._siblings.call(source, request, wire.FetchSnapshotResponse, _CHUNK_SECONDS).data
