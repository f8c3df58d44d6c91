"""Private keys, and signing and cosigning with them. Verifying needs none of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fednode.errors import BadSignature, Malformed
from fednode.tlog.checkpoint import MAX_SECONDS, TIME_BYTES, cosigned_message
from fednode.tlog.keys import (
    COSIGNATURE,
    ED25519,
    ED25519_KEY_BYTES,
    ED25519_TYPES,
    VerifierKey,
    check_key_id,
    check_key_name,
    join_key,
    split_key,
)
from fednode.tlog.note import Note, SignatureLine

_PRIVATE_PREFIX = "PRIVATE+KEY+"


@dataclass(frozen=True)
class SigningKey:
    name: str
    seed: bytes = field(repr=False)
    type: int = ED25519

    def __post_init__(self) -> None:
        check_key_name(self.name)
        if self.type not in ED25519_TYPES or len(self.seed) != ED25519_KEY_BYTES:
            raise Malformed(f"a private key is not an Ed25519 seed of {ED25519_KEY_BYTES} bytes")

    @classmethod
    def parse(cls, text: str) -> SigningKey:
        """Reads a key file's text, whatever an editor put around it. Errors never quote the key."""
        text = text.removeprefix("\ufeff").strip()
        if not text.startswith(_PRIVATE_PREFIX):
            raise Malformed(f"a private key starts with {_PRIVATE_PREFIX}")
        name, stated_id, key_type, seed = split_key(text[len(_PRIVATE_PREFIX) :], "a private key")
        key = cls(name, seed, key_type)
        check_key_id(key.verifier, stated_id)
        return key

    @cached_property
    def verifier(self) -> VerifierKey:
        return VerifierKey(self.name, self.type, self._private.public_key().public_bytes_raw())

    @cached_property
    def _private(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.seed)

    def sign(self, message: bytes) -> bytes:
        return self._private.sign(message)

    def renamed(self, name: str) -> SigningKey:
        return SigningKey(name, self.seed, self.type)

    def encode(self) -> str:
        return _PRIVATE_PREFIX + join_key(self.verifier, self.seed)


def sign_note(note: Note, signing_key: SigningKey) -> Note:
    key = signing_key.verifier
    if key.type != ED25519:
        raise BadSignature(
            f"{key.name!r:.200} is a witness's key, which only cosigns",
            remedy="Sign with a log key or an admin key.",
        )
    return note.with_lines([SignatureLine(key.name, key.id, signing_key.sign(note.text))])


def cosign(text: bytes, signing_key: SigningKey, seconds: int) -> SignatureLine:
    key = signing_key.verifier
    if key.type != COSIGNATURE:
        raise BadSignature(
            f"{key.name!r:.200} is not a witness's key", remedy="Cosign with the witness key."
        )
    if not 0 <= seconds <= MAX_SECONDS:
        raise Malformed("a cosignature's time is out of range", remedy="Check the clock.")
    signature = signing_key.sign(cosigned_message(text, seconds))
    return SignatureLine(key.name, key.id, seconds.to_bytes(TIME_BYTES, "big") + signature)
