"""The manifest file: every version's note, oldest first.

An editor or a mail program may add a BOM, CRLF, blank lines or indents. None of them carries
meaning, so reading restores the exact bytes that were signed.
"""

from __future__ import annotations

from collections.abc import Iterable

from fednode.errors import BadManifest, LimitExceeded, Malformed
from fednode.tlog.note import Note, is_signature, saved_lines
from fednode.trust.manifest import MAX_CHAIN_BYTES, MAX_VERSION_BYTES, MAX_VERSIONS
from fednode.trust.text import TITLE, lay_out

_RESEND = "Get the file again from whoever drafted it, and keep it as UTF-8 without editing it."


def join_notes(notes: Iterable[Note]) -> bytes:
    return b"\n".join(note.to_bytes() if note.lines else note.text for note in notes)


def split_notes(data: bytes) -> list[Note]:
    if len(data) > MAX_CHAIN_BYTES:
        raise LimitExceeded(f"a manifest file has at most {MAX_CHAIN_BYTES:,} bytes")
    # A line takes many times its size, so only those of one version are held.
    notes: list[Note] = []
    text: list[str] = []
    signatures: list[str] = []
    size = 0
    for line in saved_lines(data, "the manifest"):
        if line.startswith(TITLE):
            if text:
                notes.append(_restore(text, signatures))
            if len(notes) == MAX_VERSIONS:
                raise LimitExceeded(f"a manifest has at most {MAX_VERSIONS:,} versions")
            text, signatures, size = [], [], 0
        elif not text:
            raise BadManifest(
                f"this is not a manifest: it starts with {line!r:.60}",
                remedy="Name a file made by `fednode federation create`, or a federation.txt.",
            )
        size += len(line) + 1
        _check_length(size)
        if is_signature(line):
            signatures.append(line + "\n")
        elif signatures or not (line.isascii() and line.isprintable()):
            raise BadManifest(
                f"the line {line!a:.80} is neither manifest text nor a signature", remedy=_RESEND
            )
        else:
            text.append(line)
    if not text:
        raise BadManifest("the manifest is empty", remedy=_RESEND)
    return [*notes, _restore(text, signatures)]


def parse_note(data: bytes) -> Note:
    check_size(data)
    try:
        return Note.parse(data)
    except Malformed as error:
        raise BadManifest(f"a version is not a signed note: {error}", remedy=_RESEND) from None


def check_size(version: bytes) -> None:
    _check_length(len(version))


def _check_length(length: int) -> None:
    if length > MAX_VERSION_BYTES:
        raise LimitExceeded(f"one version of a manifest has at most {MAX_VERSION_BYTES:,} bytes")


def _restore(lines: list[str], signatures: list[str]) -> Note:
    text = lay_out(lines).encode()
    check_size(text)
    return parse_note(text + b"\n" + "".join(signatures).encode()) if signatures else Note(text)
