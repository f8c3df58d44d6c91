"""JSON values one at a time: alone, end to end, on lines, or as the items of an array."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator

from fednode.errors import InvalidInput
from fednode.graph.limits.json_values import check_file_values
from fednode.integrations.otlp.files import other_formats
from fednode.integrations.otlp.files.stream import (
    MAX_REQUEST_BYTES,
    PIECE_BYTES,
    ByteStream,
    check_request_size,
)
from fednode.integrations.otlp.spans import OTLP_JSON

# Files that were joined end to end may each have begun with a byte order mark.
_BLANKS = re.compile("[ \t\r\n\ufeff]*")
# Where text stops within a word or an escape, the parser blames the start of that.
_LONGEST_WORD = len("\\ud83d\\ude00")


def may_start(head: bytes) -> bool:
    return head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in b"{["


def values_in(stream: ByteStream, encoding: str) -> Iterator[tuple[str, object]]:
    text = _Window(stream, encoding)
    while text.next_mark():
        if not text.passes("["):
            yield text.value()
        elif not text.passes("]"):
            yield text.value()
            while text.passes(","):
                yield text.value()
            if not text.passes("]"):
                raise text.invalid("Expecting ',' or ']'")


class _Window:
    """The part of the text that is being read. It grows until it holds a whole value."""

    def __init__(self, stream: ByteStream, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._text = ""
        self._at = 0
        self._line = self._column = 1

    def next_mark(self) -> str:
        """Passes over blanks. Empty at the end."""
        while True:
            blanks = _BLANKS.match(self._text, self._at)
            self._move(blanks.end() if blanks else self._at)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def passes(self, mark: str) -> bool:
        if found := self.next_mark() == mark:
            self._move(self._at + 1)
        return found

    def value(self) -> tuple[str, object]:
        self.next_mark()
        place = f"line {self._line}{self._stream.within}"
        while True:
            try:
                value, end = OTLP_JSON.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_end = len(self._text) - error.pos <= _LONGEST_WORD
                unfinished = at_end or error.msg.startswith("Unterminated")
                if unfinished and self._grow():
                    continue
                if name := other_formats.name_of_script(self._text[self._at :]):
                    raise other_formats.refusal(name) from None
                self._move(error.pos)
                # A line that is cut short may seem sound until the next one.
                why = error.msg.removesuffix(" at")
                raise self.invalid(why, cut_off=unfinished).at(f"from {place}") from None
            except (ValueError, RecursionError) as error:
                raise InvalidInput(f"from {place}: not valid JSON: {error}") from None
            self._move(end)
            return place, value

    def invalid(self, why: str, *, cut_off: bool = False) -> InvalidInput:
        place = f"line {self._line} column {self._column}{self._stream.within}"
        hint = ". It may be cut off" if cut_off or self._at == len(self._text) else ""
        return InvalidInput(f"not valid JSON: {why} at {place}{hint}")

    def _move(self, to: int) -> None:
        if lines := self._text.count("\n", self._at, to):
            self._line += lines
            self._column = to - self._text.rfind("\n", self._at, to)
        else:
            self._column += to - self._at
        self._at = to

    def _grow(self) -> bool:
        """Doubles, so that parsing a value again costs no more than parsing it once did."""
        held = len(self._text) - self._at
        check_request_size(held)
        data = self._stream.take(min(max(held, PIECE_BYTES), MAX_REQUEST_BYTES + 1 - held))
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise self._not_text(error) from None
        if data:
            self._text, self._at = self._text[self._at :] + more, 0
            check_file_values(self._text, "one request in a file")
        return bool(data)

    def _not_text(self, error: UnicodeDecodeError) -> InvalidInput:
        byte = self._stream.taken - len(error.object) + error.start
        place = f"byte {byte:,}{self._stream.within}"
        rest = error.object[error.start :]
        if error.end == len(error.object) or other_formats.is_binary(rest):
            return InvalidInput(f"its text is cut off or damaged at {place}")
        return InvalidInput(f"it is not UTF-8 text (at {place})", remedy="Save it as UTF-8.")
