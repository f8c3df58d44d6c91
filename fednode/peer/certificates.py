"""Makes a peer's TLS certificate, and checks another's before it is pinned.

Each pinned certificate becomes a TLS root, so none may be able to issue others. Only a new
manifest version ends its life, so it has no expiry that could stop a federation by surprise.
"""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fednode.errors import BadManifest
from fednode.trust.certificate import TLS_NAME
from fednode.trust.manifest import PartitionEntry

# RFC 5280's date for a certificate that does not expire.
NO_END = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)

TlsKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_START = datetime(2000, 1, 1, tzinfo=UTC)
_USES = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
_REMEDY = "Use the identity.json that `fednode init` wrote for that peer."
_UNUSABLE = (
    ValueError,
    TypeError,
    InvalidSignature,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.ExtensionNotFound,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


def new_tls_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def pem_of(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def new_certificate(prefix: str) -> tuple[bytes, bytes]:
    """A private key and its self-signed certificate, both as PEM."""
    key = new_tls_key()
    # TLS libraries look a root up by its subject, so no two may have the same.
    label = f"{prefix[:31]} {secrets.token_hex(16)}"
    return pem_of(key), self_signed(key, label, [x509.DNSName(TLS_NAME)], _START, uses=_USES)


def for_hosts(key: TlsKey, hosts: Iterable[str]) -> bytes:
    """A server's certificate, which its clients take as their one root."""
    label = f"fednode host {secrets.token_hex(16)}"
    return self_signed(key, label, names_of(hosts), _START, [ExtendedKeyUsageOID.SERVER_AUTH])


def names_of(hosts: Iterable[str]) -> list[x509.GeneralName]:
    names: list[x509.GeneralName] = []
    for host in sorted(set(hosts)):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            names.append(x509.DNSName(host))
    return names


def self_signed(
    key: TlsKey,
    label: str,
    names: Iterable[x509.GeneralName],
    start: datetime,
    uses: Sequence[x509.ObjectIdentifier] = (),
) -> bytes:
    """As PEM. It never expires, and can issue no other."""
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label)])
    builder = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(NO_END)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    )
    if uses:
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def check_certificates(entries: Iterable[PartitionEntry]) -> None:
    subjects: dict[str, str] = {}
    for entry in (server for one in entries for server in one.servers):
        subject = _usable_subject(entry.certificate)
        if subject is None:
            raise BadManifest(
                f"the certificate of {entry.name} must be self-signed with P-256, not a CA, "
                f"and valid for {TLS_NAME} as both client and server",
                remedy=_REMEDY,
            )
        if (other := subjects.setdefault(subject, entry.name)) != entry.name:
            raise BadManifest(
                f"the certificates of {other} and {entry.name} have the same subject",
                remedy=_REMEDY,
            )


def _usable_subject(der: bytes) -> str | None:
    try:
        certificate = x509.load_der_x509_certificate(der)
        certificate.verify_directly_issued_by(certificate)
        key, extension = certificate.public_key(), certificate.extensions.get_extension_for_class
        usable = (
            isinstance(key, ec.EllipticCurvePublicKey)
            and isinstance(key.curve, ec.SECP256R1)
            and not extension(x509.BasicConstraints).value.ca
            and set(_USES) <= set(extension(x509.ExtendedKeyUsage).value)
            and x509.DNSName(TLS_NAME) in extension(x509.SubjectAlternativeName).value
        )
        # TLS libraries ignore case and runs of spaces when they compare subjects.
        subject = "".join(certificate.subject.rfc4514_string().lower().split())
    except _UNUSABLE:
        return None
    return subject if usable else None
