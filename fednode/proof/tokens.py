"""RFC 3161 responses: whether one covers a text, and whether a named root stands behind it.

rfc3161-client is an extra, so it loads only when a token is asked for or checked.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from fednode.errors import BadFile, BadProof, FednodeError, MissingExtra, Untrusted
from fednode.files import StrPath, read_bytes

if TYPE_CHECKING:
    from cryptography.x509 import Certificate
    from rfc3161_client import TimeStampResponse

MAX_TOKEN_BYTES = 2**16

_MAX_ROOTS_BYTES = 2**20
_CONTENT_TYPE = bytes.fromhex("060b2a864886f70d0109100104")
_IMPRINTS = {
    "2.16.840.1.101.3.4.2.1": "sha256",
    "2.16.840.1.101.3.4.2.2": "sha384",
    "2.16.840.1.101.3.4.2.3": "sha512",
}


def require_library() -> None:
    try:
        import rfc3161_client  # noqa: F401
    except ImportError:
        raise MissingExtra(
            "timestamps need the extra fednode[timestamps], which is not installed",
            remedy="In a clone of fednode, run: pip install '.[timestamps]'",
        ) from None


def read_roots(path: StrPath | None) -> list[Certificate]:
    """One DER certificate, or any number in PEM."""
    if path is None:
        return []
    require_library()
    from cryptography import x509

    data = read_bytes(path, _MAX_ROOTS_BYTES)
    try:
        if b"-----BEGIN" in data:
            roots = x509.load_pem_x509_certificates(data.removeprefix(b"\xef\xbb\xbf"))
        else:
            roots = [x509.load_der_x509_certificate(data)]
    except (ValueError, x509.InvalidVersion):
        raise BadFile(
            f"{path} holds no readable certificate",
            remedy="Name the timestamp authority's root certificate, in PEM or DER.",
        ) from None
    return list(dict.fromkeys(roots))


def check_answer(token: bytes, text: bytes, nonce: int | None) -> None:
    """What an owner can check of an authority's answer, without knowing its root."""
    with _reading():
        response = _covering(token, text)
        if response.tst_info.nonce != nonce:
            raise BadProof("the token does not repeat the request's nonce")
        _signer_of(response, token)


def check_token(token: bytes, text: bytes, roots: Sequence[Certificate]) -> datetime:
    """The time by which `text` existed. Damage is `BadProof`, and another signer `Untrusted`."""
    from rfc3161_client import VerificationError, VerifierBuilder

    with _reading():
        response = _covering(token, text)
        signer = _signer_of(response, token).subject.rfc4514_string()
        try:
            VerifierBuilder(roots=list(roots)).build().verify_message(response, text)
        except VerificationError as error:
            if "certificate verify error" in str(error) or "EKU" in str(error):
                raise Untrusted(
                    f"the named roots do not certify {signer!a:.200} for timestamping "
                    "at the token's time"
                ) from None
            raise BadProof("the token's signature does not hold") from None
        return _latest_time(response)


def _covering(token: bytes, text: bytes) -> TimeStampResponse:
    from rfc3161_client import decode_timestamp_response

    if len(token) > MAX_TOKEN_BYTES:
        raise BadProof(f"the token is larger than {MAX_TOKEN_BYTES:,} bytes")
    response = decode_timestamp_response(token)
    if response.status != 0:
        raise BadProof(f"the authority did not grant the request (status {response.status})")
    imprint = response.tst_info.message_imprint
    algorithm = _IMPRINTS.get(imprint.hash_algorithm.dotted_string)
    if algorithm is None or hashlib.new(algorithm, text).digest() != imprint.message:
        raise BadProof("the token's imprint is not that of the checkpoint")
    # Or an altered time would look like a stranger's, since the chain is judged at that time.
    if not _holds_hash(token, _content_of(token)):
        raise BadProof("the token's content is not what was signed")
    return response


def _content_of(token: bytes) -> bytes:
    """The TSTInfo's bytes, which follow its type inside two DER wrappers."""
    content = token[token.index(_CONTENT_TYPE) + len(_CONTENT_TYPE) :]
    for _ in range(2):
        start = 2 + (content[1] & 0x7F if content[1] & 0x80 else 0)
        length = int.from_bytes(content[2:start]) or content[1]
        content = content[start : start + length]
    return content


def _holds_hash(token: bytes, part: bytes) -> bool:
    """Only tells damage from an unknown signer. It never makes a token count."""
    names = ("sha1", *_IMPRINTS.values())
    return any(hashlib.new(name, part).digest() in token for name in names)


def _signer_of(response: TimeStampResponse, token: bytes) -> Certificate:
    """A token names its certificate by hash, which tells an altered one from a stranger's."""
    from cryptography import x509

    (signer,) = response.signed_data.signer_infos
    for der in response.signed_data.certificates:
        certificate = x509.load_der_x509_certificate(der)
        named = (certificate.issuer, certificate.serial_number)
        if named == (signer.issuer, signer.serial_number) and _holds_hash(token, der):
            return certificate
    raise BadProof("the token does not hold the certificate that it names")


def _latest_time(response: TimeStampResponse) -> datetime:
    """The authority's time plus the error that it admits to, in whole seconds."""
    info = response.tst_info
    time = info.gen_time.astimezone(UTC)
    if (error := info.accuracy) is None:
        return time
    micros = (error.millis or 0) * 1000 + (error.micros or 0)
    return time + timedelta(seconds=(error.seconds or 0) + math.ceil(micros / 10**6))


@contextmanager
def _reading() -> Iterator[None]:
    """The parser is lazy, and raises errors of many types. A Rust panic is no `Exception`."""
    try:
        yield
    except (FednodeError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException:
        raise BadProof("the token is not a well-formed RFC 3161 response") from None
