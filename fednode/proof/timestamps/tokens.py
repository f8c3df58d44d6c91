"""RFC 3161 responses: whether one covers a text, and whether a named root stands behind it.

The libraries are an extra, so they load only when a token is asked for or checked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from fednode import extras
from fednode.errors import BadFile, BadProof, FednodeError
from fednode.files import StrPath, read_bytes
from fednode.proof.timestamps.unsupported import UnsupportedToken

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

MAX_TOKEN_BYTES = 2**16

_MAX_ROOTS_BYTES = 2**20


def read_roots(path: StrPath | None) -> list[Certificate]:
    """One DER certificate, or any number in PEM."""
    if path is None:
        return []
    extras.require("timestamps", "checking timestamps")
    from cryptography import x509

    data = read_bytes(path, _MAX_ROOTS_BYTES)
    try:
        if b"-----BEGIN" in data:
            roots = x509.load_pem_x509_certificates(data.removeprefix(b"\xef\xbb\xbf"))
        else:
            roots = [x509.load_der_x509_certificate(data)]
    except (ValueError, x509.InvalidVersion):
        raise BadFile(
            f"{path} contains no readable certificate",
            remedy="Name the timestamp authority's root certificate, in PEM or DER.",
        ) from None
    return list(dict.fromkeys(roots))


def check_answer(answer: bytes, text: bytes, nonce: int) -> None:
    """What an owner can check of an authority's answer, without knowing its root."""
    from fednode.proof.timestamps.token_format import Token

    with _reading(answer):
        token = Token(answer)
        try:
            token.check_imprint(text)
        except UnsupportedToken:
            raise BadProof("the token's imprint is not the one that was sent") from None
        if token.nonce != nonce:
            raise BadProof("the token does not repeat the request's nonce")
        token.signer()


def check_token(answer: bytes, text: bytes, roots: Sequence[Certificate]) -> datetime:
    """The time by which `text` existed. Damage is `BadProof`, and another signer `Untrusted`."""
    from fednode.proof.timestamps.token_format import Token
    from fednode.proof.timestamps.token_trust import check_authority

    with _reading(answer):
        token = Token(answer)
        # First, or damage could pass for an unknown algorithm or a certificate out of date.
        signer = token.signer()
        token.check_imprint(text)
        check_authority(signer, token.certificates, roots, token.time)
        return token.latest_time


@contextmanager
def _reading(answer: bytes) -> Iterator[None]:
    """The parser is lazy, and raises errors of many types."""
    if len(answer) > MAX_TOKEN_BYTES:
        raise BadProof(f"the token is larger than {MAX_TOKEN_BYTES:,} bytes")
    try:
        yield
    except (FednodeError, UnsupportedToken, MemoryError):
        raise
    except Exception:
        raise BadProof("the token is not a well-formed RFC 3161 response") from None
