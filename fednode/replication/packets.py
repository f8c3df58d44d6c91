"""A signed request. Replicas know only a token's public key, so none can act as its holder."""

from __future__ import annotations

import base64
import hashlib
import os
import time
from dataclasses import dataclass, field
from functools import cached_property

from google.protobuf.message import DecodeError

from fednode.errors import Unauthenticated
from fednode.graph.times import SECOND
from fednode.tlog.keys import ED25519, VerifierKey
from fednode.tlog.signing import SigningKey
from fednode.v1 import replica_pb2 as wire

ID_BYTES = 32
# It may be carried out for this long after it is made, so clocks may differ by somewhat less.
LIFE = 120 * SECOND

_KEY_BYTES, _SIGNED_FROM = 32, 96
_KEY_NAME = "packet"


def key_of_token(secret: str) -> SigningKey:
    seed = hashlib.sha256(b"fednode/v1/token-key\0" + secret.encode()).digest()
    return SigningKey(_KEY_NAME, seed)


def public_text(key: bytes) -> str:
    """What replicas keep in the place of a token's secret."""
    return base64.urlsafe_b64encode(key).decode().rstrip("=")


def new_secret() -> str:
    return public_text(os.urandom(32))


@dataclass(frozen=True)
class SignedPacket:
    """Its key, its signature and its content, with no other spelling: its id prevents replay."""

    raw: bytes = field(repr=False)
    _opened: dict[str, wire.Packet] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def sign(cls, content: wire.Packet, partition: str, key: SigningKey) -> SignedPacket:
        content.seed, content.expires = os.urandom(32), time.time_ns() // 1000 + LIFE
        data = content.SerializeToString()
        return cls(key.verifier.public + key.sign(_message(partition, data)) + data)

    @cached_property
    def id(self) -> bytes:
        return hashlib.sha256(self.raw).digest()

    @property
    def key(self) -> bytes:
        return self.raw[:_KEY_BYTES]

    def opened(self, partition: str) -> wire.Packet:
        """Raises unless `key` signed it. Whose key that is, is for the caller to find out."""
        if partition not in self._opened:
            self._opened[partition] = self._open(partition)
        return self._opened[partition]

    def _open(self, partition: str) -> wire.Packet:
        signature, data = self.raw[_KEY_BYTES:_SIGNED_FROM], self.raw[_SIGNED_FROM:]
        if data and VerifierKey(_KEY_NAME, ED25519, self.key).verifies(
            _message(partition, data), signature
        ):
            try:
                return wire.Packet.FromString(data)
            except DecodeError:
                pass
        raise Unauthenticated(f"the request is not signed for {partition}")


def _message(partition: str, data: bytes) -> bytes:
    # No note has a NUL, so a replica's log key can sign both.
    return b"fednode/v1/packet\0%b\0%b" % (partition.encode(), hashlib.sha256(data).digest())
