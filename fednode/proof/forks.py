"""Fork proofs, which stand on their own. A missing or bad one convicts nobody."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fednode.errors import BadProof
from fednode.tlog.merkle import verify_extends
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.v1 import bundle_pb2 as pb


class Fork(NamedTuple):
    smaller: VerifiedHead
    larger: VerifiedHead

    def __str__(self) -> str:
        return (
            f"{self.larger.origin} has signed two histories: its heads of size "
            f"{self.smaller.size:,} and {self.larger.size:,} do not agree"
        )


def fork_proof(
    smaller: bytes, larger: bytes, prefix_root: bytes = b"", hashes: Sequence[bytes] = ()
) -> pb.Fork:
    """For heads of two sizes, `prefix_root` is the larger tree's root at the smaller size."""
    return pb.Fork(smaller=smaller, larger=larger, prefix_root=prefix_root, hashes=hashes)


def check_fork(proof: pb.Fork, federation: Federation) -> Fork:
    smaller, larger = federation.check_head(proof.smaller), federation.check_head(proof.larger)
    if smaller.origin != larger.origin:
        raise BadProof("the two heads are of different logs")
    prefix_root = proof.prefix_root or larger.root
    verify_extends(smaller.size, larger.size, prefix_root, larger.root, list(proof.hashes))
    if prefix_root == smaller.root:
        raise BadProof("the two heads lie on one history")
    return Fork(smaller, larger)
