"""Fork proofs, which stand on their own. A missing or bad one convicts nobody.

Invariant: a proof that holds under one version of the manifest holds under every later one. So
what it convicts is a log key, which may since have been retired, and not whoever held that key.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fednode.errors import BadProof, BadSignature, Untrusted
from fednode.proof.trusted_core.findings import Fault
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.tlog.merkle import verify_extends
from fednode.tlog.note import Note
from fednode.trust.federation import Federation
from fednode.v1 import bundle_pb2 as pb


class Fork(NamedTuple):
    smaller: Checkpoint
    larger: Checkpoint
    # It signed both heads, or one that contradicts what was settled under an earlier key.
    key: VerifierKey
    is_retired: bool
    # The manifest still vouches for both heads.
    is_vouched: bool
    # With only the signatures that were verified.
    proof: pb.Fork

    def __str__(self) -> str:
        fact = (
            f"{self.larger.origin} has signed two histories: its heads of size "
            f"{self.smaller.size:,} and {self.larger.size:,} do not agree"
        )
        if not self.is_retired:
            return fact
        if self.key.needed > 1:
            return (
                f"{fact}. {self.key.needed} replicas of a set that is now retired did this. The "
                "proof does not show who held their keys or when they signed"
            )
        return (
            f"{fact}. Its log key {self.key.id.hex()} did this, and is now retired. The proof does "
            "not show who held that key or when they signed: it may have been stolen"
        )


def fork_proof(
    smaller: bytes, larger: bytes, prefix_root: bytes = b"", hashes: Sequence[bytes] = ()
) -> pb.Fork:
    """For heads of two sizes, `prefix_root` is the larger tree's root at the smaller size."""
    return pb.Fork(smaller=smaller, larger=larger, prefix_root=prefix_root, hashes=hashes)


def check_fork(proof: pb.Fork, federation: Federation) -> Fork:
    one, other = _signed(proof.smaller, federation), _signed(proof.larger, federation)
    smaller, larger = one.head, other.head
    if smaller.origin != larger.origin:
        raise BadProof("the two heads are of different logs")
    key = _culprit(one, other, federation)
    prefix_root = proof.prefix_root or larger.root
    verify_extends(smaller.size, larger.size, prefix_root, larger.root, list(proof.hashes))
    if prefix_root == smaller.root:
        raise BadProof("the two heads lie on one history")
    return Fork(
        smaller,
        larger,
        key,
        federation.is_retired(larger.origin, key),
        one.is_vouched and other.is_vouched,
        fork_proof(one.note, other.note, proof.prefix_root, proof.hashes),
    )


class Conviction(Fault):
    def __init__(self, fork: Fork) -> None:
        super().__init__("fork", str(fork))
        self.origin = fork.larger.origin


def convict(proof: pb.Fork, federation: Federation) -> None:
    """For the reader of bundles, which takes only errors from a check that is passed in."""
    raise Conviction(check_fork(proof, federation))


class _Signed(NamedTuple):
    head: Checkpoint
    note: bytes
    # Oldest first.
    keys: list[VerifierKey]
    is_vouched: bool


def _signed(data: bytes, federation: Federation) -> _Signed:
    note = Note.parse(data)
    head = Checkpoint.parse(note.text)
    keys = [key for key in federation.log_keys(head.origin) if note.signed_by(key)]
    if not keys:
        raise Untrusted(f"no key that the manifest lists for {head.origin!a:.250} signed this head")
    try:
        return _Signed(head, federation.check_head(data).vouched_note.to_bytes(), keys, True)
    except (Untrusted, BadSignature):
        lines = [line for key in keys for line in note.lines_of(key)]
        return _Signed(head, Note(note.text).with_lines(lines).to_bytes(), keys, False)


def _culprit(one: _Signed, other: _Signed, federation: Federation) -> VerifierKey:
    if shared := [key for key in one.keys if key in other.keys]:
        return shared[-1]
    order = federation.log_keys(one.head.origin)
    earlier, later = sorted((one, other), key=lambda signed: order.index(signed.keys[-1]))
    # Or the thief of a retired key could frame its successor with a single head.
    if not earlier.is_vouched:
        raise Untrusted(
            "two keys signed its heads, and neither a quorum nor the manifest stands behind "
            "the head of the earlier key"
        )
    return later.keys[-1]
