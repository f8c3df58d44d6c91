"""The C2SP witness protocol: its one request, and the checks on it in the specification's order."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from fednode.errors import BadProof, BadSignature, Malformed
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.encoding import from_base64, from_decimal, to_base64
from fednode.tlog.keys import VerifierKey
from fednode.tlog.merkle import EMPTY_ROOT, HASH_BYTES, verify_extends
from fednode.tlog.note import Note, SignatureLine, decode_signed_text

ADD_CHECKPOINT = "add-checkpoint"
SIZE_TYPE = "text/x.tlog.size"
MAX_PROOF_HASHES = 63
MAX_REQUEST_BYTES = 2**18


class Refusal(Exception):
    """Any answer but 200. For a conflict, `reason` is the size that the witness holds."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.body = f"{reason}\n".encode()


@dataclass(frozen=True)
class Submission:
    """A request from a known log. `note` keeps only the signatures that were verified."""

    old_size: int
    proof: Sequence[bytes]
    note: Note
    checkpoint: Checkpoint

    def check_follows(self, held: Checkpoint | None) -> None:
        size, root = (0, EMPTY_ROOT) if held is None else (held.size, held.root)
        if self.old_size != size:
            raise Refusal(HTTPStatus.CONFLICT, str(size))
        try:
            verify_extends(size, self.checkpoint.size, root, self.checkpoint.root, self.proof)
        except BadProof as error:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None


def origin_hash(origin: str) -> str:
    return hashlib.sha256(origin.encode()).hexdigest()


def write_request(old_size: int, proof: Sequence[bytes], note: Note) -> bytes:
    lines = (f"old {old_size}", *map(to_base64, proof), "")
    return "".join(f"{line}\n" for line in lines).encode() + note.to_bytes()


def read_request(body: bytes, logs: Mapping[str, Sequence[VerifierKey]]) -> Submission:
    """Makes every check that needs no stored state. `logs` holds the keys of each origin."""
    try:
        preamble, _, signed = body.partition(b"\n\n")
        old_size, proof = _read_preamble(preamble + b"\n")
        text, separator, _ = signed.rpartition(b"\n\n")
        if not separator:
            raise Malformed("the request contains no signed checkpoint")
        checkpoint = Checkpoint.parse(text + b"\n")
        if checkpoint.origin not in logs:
            raise Refusal(HTTPStatus.NOT_FOUND, "this witness does not follow that log")
        note = _verified(signed, logs[checkpoint.origin])
    except Malformed as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None
    except BadSignature as error:
        raise Refusal(HTTPStatus.FORBIDDEN, str(error)) from None
    if old_size > checkpoint.size:
        raise Refusal(HTTPStatus.BAD_REQUEST, "the old size is above the checkpoint's")
    return Submission(old_size, proof, note, checkpoint)


def read_size(body: bytes) -> int | None:
    """The size in a conflict. Older witnesses send none for a rival root."""
    try:
        return from_decimal(body.strip().decode(errors="replace"), "a size")
    except Malformed:
        return None


def _read_preamble(data: bytes) -> tuple[int, list[bytes]]:
    first, *lines = decode_signed_text(data, "the request")[:-1].split("\n")
    if not first.startswith("old "):
        raise Malformed("the request does not start with the old size")
    if len(lines) > MAX_PROOF_HASHES:
        raise Malformed(f"a proof has at most {MAX_PROOF_HASHES} hashes")
    proof = [from_base64(line, "a hash of the proof") for line in lines]
    if any(len(one) != HASH_BYTES for one in proof):
        raise Malformed(f"a hash of the proof is not {HASH_BYTES} bytes long")
    return from_decimal(first.removeprefix("old "), "the old size"), proof


def _verified(signed: bytes, keys: Sequence[VerifierKey]) -> Note:
    # A line in a trusted key's name that cannot be read is a bad signature, not a bad request.
    starts = tuple(f"\u2014 {key.name} ".encode() for key in keys)
    for line in signed.rpartition(b"\n\n")[2].split(b"\n"):
        if line.startswith(starts):
            try:
                SignatureLine.parse(line + b"\n")
            except Malformed as error:
                raise BadSignature(str(error)) from None
    note = Note.parse(signed)
    verified = {note.line_of(key) for key in keys if note.signed_by(key)}
    if not verified:
        raise BadSignature("no key that this witness has for the log signed the checkpoint")
    return Note(note.text, tuple(line for line in note.lines if line in verified))
