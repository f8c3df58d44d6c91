"""C2SP tlog-proof files: one entry's index, its inclusion proof and the signed head."""

from __future__ import annotations

from dataclasses import dataclass

from fednode.errors import Malformed
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.encoding import from_base64, from_decimal, to_base64
from fednode.tlog.merkle import leaf_hash, verify_inclusion
from fednode.tlog.note import Note, decode_signed_text

_FORMAT = "c2sp.org/tlog-proof@v1"
_MAX_HASHES = 63


@dataclass(frozen=True)
class TlogProof:
    index: int
    hashes: tuple[bytes, ...]
    note: Note
    # Nothing authenticates it.
    extra: bytes | None = None

    @classmethod
    def parse(cls, data: bytes) -> TlogProof:
        top, _, note = decode_signed_text(data, "a tlog-proof").partition("\n\n")
        first, *lines = top.split("\n", _MAX_HASHES + 3)
        if first != _FORMAT:
            raise Malformed(f"a tlog-proof starts with the line {_FORMAT}")
        extra = None
        if lines and lines[0].startswith("extra "):
            extra = from_base64(lines.pop(0).removeprefix("extra "), "a proof's extra data")
        if not lines or not lines[0].startswith("index "):
            raise Malformed("a tlog-proof has no index")
        index = from_decimal(lines.pop(0).removeprefix("index "), "a proof's index")
        if len(lines) > _MAX_HASHES:
            raise Malformed(f"a tlog-proof has more than {_MAX_HASHES} hashes")
        hashes = tuple(from_base64(line, "a proof's hash") for line in lines)
        return cls(index, hashes, Note.parse(note.encode()), extra)

    def to_bytes(self) -> bytes:
        extra = [] if self.extra is None else [f"extra {to_base64(self.extra)}"]
        lines = [_FORMAT, *extra, f"index {self.index}", *map(to_base64, self.hashes), ""]
        return "".join(f"{line}\n" for line in lines).encode() + self.note.to_bytes()

    def check_inclusion(self, entry: bytes) -> None:
        """Says nothing of who signed the head: ask a manifest or a `TlogPolicy`."""
        head = Checkpoint.parse(self.note.text)
        verify_inclusion(leaf_hash(entry), self.index, head.size, self.hashes, head.root)
