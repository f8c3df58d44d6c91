"""C2SP signed notes.

Invariant: a note that parses has one spelling, so `to_bytes` gives back the bytes received.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from fednode.errors import BadSignature, Malformed
from fednode.files import decode_text
from fednode.tlog.encoding import from_base64, to_base64
from fednode.tlog.keys import ED25519, KEY_ID_BYTES, VerifierKey, check_key_name

MAX_NOTE_BYTES = 16 * 2**20
MAX_SIGNATURES = 1024

_DASH = "\u2014"
_CONTROL = re.compile(rb"[\x00-\x09\x0b-\x1f]")
_SAVED_LINE = re.compile(r"[^ \t\r\n][^\r\n]*")
_RESAVED = "Signed bytes must stay exact. Copy the original again, without opening it in an editor."


@dataclass(frozen=True)
class SignatureLine:
    name: str
    key_id: bytes
    signature: bytes

    def __post_init__(self) -> None:
        check_key_name(self.name)
        if len(self.key_id) != KEY_ID_BYTES or not self.signature:
            raise Malformed(f"the signature of {self.name!r:.80} is too short")

    @classmethod
    def parse(cls, line: bytes) -> SignatureLine:
        """One line, with its newline."""
        parts = decode_signed_text(line, "a signature line")[:-1].split(" ", 3)
        if len(parts) != 3 or parts[0] != _DASH:
            raise Malformed("a signature line is not an em dash, a name and a signature")
        payload = from_base64(parts[2], f"the signature of {parts[1]!r:.80}")
        return cls(parts[1], payload[:KEY_ID_BYTES], payload[KEY_ID_BYTES:])

    def to_bytes(self) -> bytes:
        return f"{_DASH} {self.name} {to_base64(self.key_id + self.signature)}\n".encode()


@dataclass(frozen=True)
class Note:
    """Holding one says nothing of who signed it: ask `signed_by`."""

    text: bytes
    lines: tuple[SignatureLine, ...] = ()

    def __post_init__(self) -> None:
        decode_signed_text(self.text, "a note")
        _check_signature_count(len(self.lines))
        if len(self._by_key) != len(self.lines):
            raise Malformed("a note has two signature lines for one key")

    @classmethod
    def parse(cls, data: bytes) -> Note:
        decode_signed_text(data, "a note")
        text, separator, block = data.rpartition(b"\n\n")
        if not separator:
            raise Malformed("a note has no signatures, or no blank line before them")
        if not block:
            raise Malformed("a note ends in a blank line, not in a signature", remedy=_RESAVED)
        _check_signature_count(block.count(b"\n"))
        lines = (SignatureLine.parse(line + b"\n") for line in block[:-1].split(b"\n"))
        return cls(text + b"\n", tuple(lines))

    def to_bytes(self) -> bytes:
        return b"".join((self.text, b"\n", *(line.to_bytes() for line in self.lines)))

    @cached_property
    def _by_key(self) -> dict[tuple[str, bytes], SignatureLine]:
        return {(line.name, line.key_id): line for line in self.lines}

    @cached_property
    def _sound(self) -> set[tuple[VerifierKey, bytes, bytes]]:
        return set()

    def verifies(self, key: VerifierKey, message: bytes, signature: bytes) -> bool:
        """Each line is checked once, though a replica's key may be in thousands of quorums."""
        claim = key, message, signature
        if claim not in self._sound and key.verifies(message, signature):
            self._sound.add(claim)
        return claim in self._sound

    def line_of(self, key: VerifierKey) -> SignatureLine | None:
        """The line that claims to be this key's. It is not verified."""
        return self._by_key.get((key.name, key.id))

    def lines_of(self, key: VerifierKey) -> list[SignatureLine]:
        """Those of its members, or none if they are too few. They are not verified."""
        lines = list(filter(None, map(self.line_of, key.members)))
        return lines if len(lines) >= key.needed else []

    def signed_by(self, key: VerifierKey) -> bool:
        """A cosignature is not a signature: `checkpoint.cosigned_at` checks those."""
        return bool(self.lines_of(key)) and sum(map(self._holds, key.members)) >= key.needed

    def _holds(self, key: VerifierKey) -> bool:
        line = self.line_of(key)
        if line is None or key.type != ED25519:
            return False
        if not self.verifies(key, self.text, line.signature):
            raise BadSignature(f"the signature of {key.name!r:.200} does not match the note's text")
        return True

    def with_lines(self, lines: Iterable[SignatureLine]) -> Note:
        """A key's new line takes the place of its old one."""
        by_key = {(line.name, line.key_id): line for line in (*self.lines, *lines)}
        return Note(self.text, tuple(by_key.values()))


def decode_signed_text(data: bytes, what: str) -> str:
    """Whole lines of UTF-8 with no control character. Errors name what an editor may have done."""
    if not data:
        raise Malformed(f"{what} is empty")
    if len(data) > MAX_NOTE_BYTES:
        raise Malformed(f"{what} is larger than {MAX_NOTE_BYTES >> 20} MiB")
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Malformed(f"{what} starts with a byte order mark (BOM)", remedy=_RESAVED)
    if control := _CONTROL.search(data):
        if data.startswith(b"\r\n", control.start()):
            raise Malformed(f"{what} has Windows line endings (CRLF)", remedy=_RESAVED)
        raise Malformed(f"{what} has a control character at byte {control.start()}")
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise Malformed(f"{what} is not UTF-8 (at byte {error.start})") from None
    if not text.endswith("\n"):
        raise Malformed(f"{what} does not end in a newline", remedy=_RESAVED)
    return text


def saved_lines(data: bytes, source: object) -> Iterator[str]:
    """The lines of a person's file, without what an editor or a mail program may have added.

    That is a BOM, other line endings, blank lines and indents. No manifest or anchor signs any.
    """
    return (row[0].rstrip(" \t") for row in _SAVED_LINE.finditer(decode_text(data, source)))


def is_signature(line: str) -> bool:
    return line.startswith(f"{_DASH} ")


def _check_signature_count(count: int) -> None:
    if count > MAX_SIGNATURES:
        raise Malformed(f"a note has more than {MAX_SIGNATURES:,} signatures")
