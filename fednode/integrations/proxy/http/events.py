"""Server-sent events, read as a client would read them, and written anew."""

from __future__ import annotations

from collections.abc import AsyncIterable
from dataclasses import dataclass, field

from fednode.integrations.proxy.lines import TOO_LONG, Lines
from fednode.integrations.proxy.messages import MOST_BYTES

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass
class Event:
    """One with nothing in it keeps a connection alive."""

    # Its `id`, `retry` and `event`.
    marks: dict[bytes, bytes] = field(default_factory=dict)
    data: bytes | None = None

    @property
    def is_message(self) -> bool:
        return bool(self.data and self.data.strip()) and self.marks.get(b"event") in (
            None,
            b"",
            b"message",
        )

    def written_with(self, data: bytes | None) -> bytes:
        """Without its message, it still moves the place from which a client resumes."""
        lines = [b"%s: %s\n" % mark for mark in self.marks.items() if data or mark[0] != b"event"]
        if data or (self.data is not None and lines):
            lines.append(b"data: %s\n" % (data or b""))
        return b"".join(lines or [b":\n"]) + b"\n"


class _WithLineFeeds:
    """A line may also end in a carriage return, or in both."""

    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks, self._after_return = aiter(chunks), False

    def __aiter__(self) -> _WithLineFeeds:
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        rest = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r") if chunk else self._after_return
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class EventReader:
    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._lines = Lines(_WithLineFeeds(chunks))

    def __aiter__(self) -> EventReader:
        return self

    async def __anext__(self) -> Event:
        event, data, size = Event(), list[bytes](), 0
        while line := await anext(self._lines):
            name, _, value = line.removeprefix(_BYTE_ORDER_MARK).partition(b":")
            value = value.removeprefix(b" ")
            if name == b"data":
                size += len(line)
                data.append(value)
            elif name in (b"id", b"retry", b"event"):
                event.marks[name] = value
            elif not (name or data or event.marks):
                break
            if size > MOST_BYTES or line == TOO_LONG:
                data = [TOO_LONG]
        event.data = b"\n".join(data) if data else None
        return event
