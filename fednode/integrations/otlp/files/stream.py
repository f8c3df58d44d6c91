"""Bytes that come in pieces, so that a file is never held whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fednode.errors import InvalidInput, LimitExceeded

# A request is parsed whole.
MAX_REQUEST_BYTES = 128 * 2**20
PIECE_BYTES = 2**18


def check_request_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise LimitExceeded(f"one request in a file takes at most {MAX_REQUEST_BYTES >> 20} MiB")


class ByteStream:
    def __init__(self, pieces: Iterable[bytes], within: str = "") -> None:
        """`within` follows a line or a byte in messages, if it is not one of the file's own."""
        self.within = within
        self.taken = 0
        self._pieces = iter(pieces)
        self._held = bytearray()

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: self.take(PIECE_BYTES), b"")

    @property
    def place(self) -> str:
        return f"byte {self.taken:,}{self.within}"

    def peek(self, size: int) -> bytes:
        """Fewer only at the end."""
        while len(self._held) < size and (piece := next(self._pieces, None)) is not None:
            self._held += piece
        return bytes(self._held[:size])

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        del self._held[:size]
        self.taken += len(data)
        return data

    def take_request(self, header: int, size: int) -> bytes:
        """The `size` bytes after a header that gave their number."""
        place = self.place
        self.take(header)
        data = self.take(min(size, MAX_REQUEST_BYTES + 1))
        check_request_size(len(data))
        if len(data) < size:
            raise InvalidInput(
                f"it is cut off: the request at {place} has {len(data):,} of its {size:,} bytes"
            )
        return data
