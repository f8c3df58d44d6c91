"""Lines from a stream of bytes, each of a bounded length."""

from __future__ import annotations

from collections.abc import AsyncIterable

from fednode.integrations.proxy.messages import MOST_BYTES

# In place of a line that is too long. No reader takes it for JSON.
TOO_LONG = b"\0"


class Lines:
    """Each comes without its line feed."""

    def __init__(self, chunks: AsyncIterable[bytes | bytearray]) -> None:
        self._chunks = aiter(chunks)
        self._buffer = bytearray()

    def __aiter__(self) -> Lines:
        return self

    async def __anext__(self) -> bytes:
        searched, is_too_long = 0, False
        while (end := self._buffer.find(b"\n", searched)) < 0:
            if len(self._buffer) > MOST_BYTES:
                self._buffer.clear()
                is_too_long = True
            searched = len(self._buffer)
            if (chunk := await anext(self._chunks, None)) is None:
                if not self._buffer:
                    raise StopAsyncIteration
                chunk = b"\n"
            self._buffer += chunk
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return TOO_LONG if is_too_long else line
