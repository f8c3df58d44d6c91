"""C2SP checkpoints, which are the text of a log's head, and witnesses' cosignatures on them."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from fednode.errors import BadSignature, Malformed
from fednode.tlog.encoding import from_base64, from_decimal, to_base64
from fednode.tlog.keys import COSIGNATURE, VerifierKey
from fednode.tlog.merkle import HASH_BYTES, MAX_SIZE
from fednode.tlog.note import Note, decode_signed_text

MAX_CHECKPOINT_BYTES = 2**16

TIME_BYTES = 8
MAX_SECONDS = 2**63 - 1


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes
    # fednode writes none. They don't make two heads differ: only the tree can fork.
    extensions: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if any(not line or "\n" in line for line in (self.origin, *self.extensions)):
            raise Malformed("a checkpoint has a blank or broken line")
        if not 0 <= self.size <= MAX_SIZE:
            raise Malformed("a checkpoint's size is out of range")
        if len(self.root) != HASH_BYTES:
            raise Malformed(f"a checkpoint's root is not {HASH_BYTES} bytes long")

    @classmethod
    def parse(cls, text: bytes) -> Checkpoint:
        if len(text) > MAX_CHECKPOINT_BYTES:
            raise Malformed(f"a checkpoint is larger than {MAX_CHECKPOINT_BYTES:,} bytes")
        lines = decode_signed_text(text, "a checkpoint")[:-1].split("\n")
        if "" in lines:
            raise Malformed("a checkpoint has a blank line")
        if len(lines) < 3:
            raise Malformed("a checkpoint needs three lines: its origin, size and root")
        origin, size, root, *extensions = lines
        return cls(
            origin,
            from_decimal(size, "a checkpoint's size"),
            from_base64(root, "a checkpoint's root"),
            tuple(extensions),
        )

    @property
    def text(self) -> bytes:
        lines = (self.origin, str(self.size), to_base64(self.root), *self.extensions)
        return "".join(f"{line}\n" for line in lines).encode()


def cosigned_at(note: Note, key: VerifierKey) -> int | None:
    """When this witness says that it saw the head, in Unix seconds; None if it has no line.

    For replicas, the latest time by which a whole quorum had seen no larger head. Their middle
    time would not do: f liars and f replicas that were away could renew any old head.
    """
    times = cosigned_times(note, key)
    return times[-key.needed] if times else None


def cosigned_times(note: Note, key: VerifierKey) -> list[int]:
    """Those of its members, oldest first, or none if they are too few."""
    times = [_time_of(note, one) for one in key.members] if note.lines_of(key) else []
    given = sorted(seconds for seconds in times if seconds is not None)
    return given if len(given) >= key.needed else []


def _time_of(note: Note, key: VerifierKey) -> int | None:
    line = note.line_of(key)
    if line is None or not key.can_cosign:
        return None
    seconds = int.from_bytes(line.signature[:TIME_BYTES], "big")
    if key.type == COSIGNATURE:
        message = cosigned_message(note.text, seconds)
    else:
        message = _subtree_message(key.name, Checkpoint.parse(note.text), seconds)
    if seconds > MAX_SECONDS or not note.verifies(key, message, line.signature[TIME_BYTES:]):
        raise BadSignature(f"the cosignature of {key.name!r:.200} does not match the head")
    # With the time 0 an ML-DSA cosigner signs any older tree too, so such a line dates nothing.
    return seconds if seconds or key.type == COSIGNATURE else None


def _subtree_message(cosigner: str, head: Checkpoint, seconds: int) -> bytes:
    name, origin = cosigner.encode(), head.origin.encode()
    if len(origin) > 0xFF:
        raise BadSignature("no ML-DSA-44 cosignature covers an origin of more than 255 bytes")
    layout = f">12sB{len(name)}sQB{len(origin)}sQQ{HASH_BYTES}s"
    parts = (len(name), name, seconds, len(origin), origin, 0, head.size, head.root)
    return struct.pack(layout, b"subtree/v1\n\0", *parts)


def cosigned_message(text: bytes, seconds: int) -> bytes:
    return b"cosignature/v1\ntime %d\n" % seconds + text
