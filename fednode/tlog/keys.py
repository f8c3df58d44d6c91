"""The public keys of C2SP signed notes, and their text form."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey

from fednode.errors import Malformed
from fednode.tlog.encoding import from_base64, to_base64

ED25519 = 1
COSIGNATURE = 4
ML_DSA_COSIGNATURE = 6
KEY_ID_BYTES = 4

_ECDSA = 2
# It is never written, and verifies no signature of its own.
_QUORUM = 0xFF
ED25519_TYPES = (ED25519, COSIGNATURE)
ED25519_KEY_BYTES = 32
_ML_DSA_KEY_BYTES = 1312
# The signed message gives the name's length in one byte.
_ML_DSA_NAME_BYTES = 255
_NAME = re.compile(r"[^\s+\x00-\x1f\ud800-\udfff]+")


def check_key_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Malformed(f"the key name {name!r:.80} is empty or has a space, a control or a '+'")


@dataclass(frozen=True)
class VerifierKey:
    """A key of an unknown type, or an ML-DSA key out of shape, parses and verifies nothing."""

    name: str
    type: int
    public: bytes

    def __post_init__(self) -> None:
        check_key_name(self.name)
        if not 0 <= self.type <= 0xFF or not self.public:
            raise Malformed(f"the key {self.name!r:.80} has no type or no bytes")
        if self.type in ED25519_TYPES and len(self.public) != ED25519_KEY_BYTES:
            raise Malformed(
                f"the Ed25519 key {self.name!r:.80} is not {ED25519_KEY_BYTES} bytes long"
            )

    @classmethod
    def parse(cls, vkey: str) -> VerifierKey:
        name, stated_id, key_type, public = split_key(vkey, "a verifier key")
        key = cls(name, key_type, public)
        check_key_id(key, stated_id)
        return key

    @cached_property
    def id(self) -> bytes:
        context = b"" if self.type == _ECDSA else self.name.encode() + bytes((0x0A, self.type))
        return sha256(context + self.public).digest()[:KEY_ID_BYTES]

    @property
    def can_cosign(self) -> bool:
        return self.type == COSIGNATURE or (
            self.type == ML_DSA_COSIGNATURE
            and len(self.public) == _ML_DSA_KEY_BYTES
            and len(self.name.encode()) <= _ML_DSA_NAME_BYTES
        )

    def verifies(self, message: bytes, signature: bytes) -> bool:
        try:
            if self.type in ED25519_TYPES:
                Ed25519PublicKey.from_public_bytes(self.public).verify(signature, message)
            elif self.can_cosign:
                MLDSA44PublicKey.from_public_bytes(self.public).verify(signature, message)
            else:
                return False
        except InvalidSignature:
            return False
        return True

    @property
    def members(self) -> tuple[VerifierKey, ...]:
        """The keys that sign for it."""
        return (self,)

    @property
    def needed(self) -> int:
        return 1

    def __str__(self) -> str:
        return join_key(self, self.public)


@dataclass(frozen=True)
class KeyQuorum(VerifierKey):
    """The keys of 3f+1 replicas. 2f+1 of them count as one key, and fewer count for nothing."""

    keys: tuple[VerifierKey, ...]

    @classmethod
    def of(cls, keys: Iterable[VerifierKey]) -> KeyQuorum:
        held = tuple(keys)
        return cls(held[0].name, _QUORUM, b"".join(key.public for key in held), held)

    @property
    def members(self) -> tuple[VerifierKey, ...]:
        return self.keys

    @property
    def needed(self) -> int:
        return 2 * liars_among(len(self.keys)) + 1

    @property
    def can_cosign(self) -> bool:
        return all(key.can_cosign for key in self.keys)


def liars_among(replicas: int) -> int:
    return (replicas - 1) // 3


def join_key(key: VerifierKey, material: bytes) -> str:
    return f"{key.name}+{key.id.hex()}+{to_base64(bytes((key.type,)) + material)}"


def split_key(text: str, what: str) -> tuple[str, str, int, bytes]:
    parts = text.split("+", 2)
    if len(parts) != 3 or not parts[2]:
        raise Malformed(f"{what} does not have the form name+id+key")
    material = from_base64(parts[2], what)
    return parts[0], parts[1], material[0], material[1:]


def check_key_id(key: VerifierKey, stated_id: str) -> None:
    if stated_id != key.id.hex():
        raise Malformed(f"the id of the key {key.name!r:.80} does not match its name and bytes")
