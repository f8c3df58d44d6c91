"""The packets that this replica has voted for, on disk until they have been carried out.

Invariant: a packet is synced before the vote for its block. So of a decided block, f+1 honest
replicas hold every packet. They stay a while longer for a replica that is behind, but not past
an erasure.
"""

from __future__ import annotations

import os
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fednode.file_writing import make_folder, sync_data, sync_directory
from fednode.replication.packets import SignedPacket

# A record's height, length and checksum.
_HEAD = struct.Struct("<QII")
_SEGMENT_BYTES = 4 * 2**20
_KEPT_BYTES = 256 * 2**20


class _Place(NamedTuple):
    height: int
    start: int
    length: int


@dataclass
class _Segment:
    path: Path
    size: int = 0
    last_height: int = 0
    places: dict[bytes, _Place] = field(default_factory=dict)

    def note(self, packet: SignedPacket, height: int) -> None:
        self.places[packet.id] = _Place(height, self.size + _HEAD.size, len(packet.raw))
        self.size += _HEAD.size + len(packet.raw)
        self.last_height = max(self.last_height, height)

    def read(self, place: _Place) -> SignedPacket:
        with self.path.open("rb") as file:
            return SignedPacket(os.pread(file.fileno(), place.length, place.start))


class Spool:
    def __init__(self, folder: Path) -> None:
        make_folder(folder, 0o700)
        self._folder = folder
        self._lock = threading.Lock()
        paths = sorted(path for path in folder.iterdir() if path.name.isdecimal())
        self._segments = list(map(_scanned, paths))
        sync_directory(folder)
        self._destroyed_through = 0
        self._number = int(paths[-1].name) if paths else 0
        # None of those, since a torn record would hide all that followed it.
        self._open: _Segment | None = None

    def keep(self, packets: Iterable[SignedPacket], height: int) -> None:
        """Returns once they are durable, for a block of that height."""
        with self._lock:
            if height <= self._destroyed_through:
                # The engine gives old blocks again, and a client may have sent their packets again.
                return
            if new := [(one, height) for one in packets if self._height_of(one.id) < height]:
                self._append(new)

    def get(self, id: bytes) -> SignedPacket | None:
        with self._lock:
            for segment in reversed(self._segments):
                if (place := segment.places.get(id)) and (packet := segment.read(place)).id == id:
                    return packet
        return None

    def trim(self, done_here: int, done_by_all: int) -> None:
        """A replica that is too far behind is rebuilt instead."""
        with self._lock:
            for segment in list(self._segments):
                is_full = sum(one.size for one in self._segments) > _KEPT_BYTES
                if segment.last_height <= (done_here if is_full else min(done_here, done_by_all)):
                    self._delete(segment)

    def destroy_through(self, height: int) -> None:
        """Leaves in no file a packet of that height or an earlier one."""
        with self._lock:
            self._destroyed_through = max(self._destroyed_through, height)
            doomed = [
                segment
                for segment in self._segments
                if segment.size != segment.path.stat().st_size
                or sum(_HEAD.size + p.length for p in segment.places.values() if p.height > height)
                != segment.size
            ]
            if doomed:
                self._open = None
            # First those that need no copy, which makes room on a full disk.
            for segment in sorted(doomed, key=lambda one: one.last_height):
                later = [place for place in segment.places.values() if place.height > height]
                if later:
                    self._append([(segment.read(place), place.height) for place in later])
                self._delete(segment)
            # Also for those that were trimmed.
            sync_directory(self._folder)

    def _height_of(self, id: bytes) -> int:
        return max((one.places[id].height for one in self._segments if id in one.places), default=0)

    def _append(self, packets: list[tuple[SignedPacket, int]]) -> None:
        segment, self._open = self._open, None
        is_new = segment is None or segment.size >= _SEGMENT_BYTES
        if segment is None or is_new:
            self._number += 1
            segment = _Segment(self._folder / f"{self._number:012}")
        with open(
            segment.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            if is_new:
                self._segments.append(segment)
            for packet, height in packets:
                file.write(_HEAD.pack(height, len(packet.raw), _checksum(height, packet.raw)))
                file.write(packet.raw)
            file.flush()
            sync_data(file.fileno())
        if is_new:
            sync_directory(self._folder)
        for packet, height in packets:
            segment.note(packet, height)
        self._open = segment

    def _delete(self, segment: _Segment) -> None:
        segment.path.unlink()
        self._segments.remove(segment)
        if segment is self._open:
            self._open = None


def _checksum(height: int, raw: bytes) -> int:
    return zlib.crc32(raw, zlib.crc32(b"%d" % height))


def _scanned(path: Path) -> _Segment:
    segment = _Segment(path)
    with path.open("rb") as file:
        data = file.read()
        # The process that wrote it may have been killed before its sync.
        sync_data(file.fileno())
    for packet, height in _records(data):
        segment.note(packet, height)
    return segment


def _records(data: bytes) -> Iterator[tuple[SignedPacket, int]]:
    at = 0
    while at + _HEAD.size <= len(data):
        height, length, checksum = _HEAD.unpack_from(data, at)
        at += _HEAD.size + length
        if checksum != _checksum(height, raw := data[at - length : at]):
            return
        yield SignedPacket(raw), height
