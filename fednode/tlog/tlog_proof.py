"""C2SP tlog-proof files: one entry's index, its inclusion proof and the signed head."""

from __future__ import annotations

from dataclasses import dataclass

from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.encoding import to_base64
from fednode.tlog.inclusion import verify_inclusion
from fednode.tlog.merkle import leaf_hash
from fednode.tlog.note import Note

_FORMAT = "c2sp.org/tlog-proof@v1"


@dataclass(frozen=True)
class TlogProof:
    index: int
    hashes: tuple[bytes, ...]
    note: Note

    def to_bytes(self) -> bytes:
        lines = [_FORMAT, f"index {self.index}", *map(to_base64, self.hashes), ""]
        return "".join(f"{line}\n" for line in lines).encode() + self.note.to_bytes()

    def check_inclusion(self, entry: bytes) -> None:
        """Says nothing of who signed the head: ask a manifest."""
        head = Checkpoint.parse(self.note.text)
        verify_inclusion(leaf_hash(entry), self.index, head.size, self.hashes, head.root)
