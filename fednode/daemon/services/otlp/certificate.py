"""The receiver's own certificate. An exporter checks the host's name, which the peer's lacks."""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fednode.errors import BadFile
from fednode.files import read_bytes, write_file
from fednode.peer.certificates import NO_END, new_tls_key, pem_of
from fednode.peer.config import OTLP_CERTIFICATE, OTLP_KEY
from fednode.peer.directory import PeerDirectory
from fednode.peer.keys import KeyFile, stored_form
from fednode.rpc.client import TlsIdentity

_Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_log = logging.getLogger(__name__)


def identity_for(directory: PeerDirectory, hosts: Iterable[str]) -> TlsIdentity:
    """Keeps the certificate that exporters hold, for as long as it serves these hosts."""
    names, path = [_name(host) for host in sorted(set(hosts))], directory.path / OTLP_CERTIFICATE
    with directory.locked():
        key = stored_key(directory) or _new_key(directory)
        kept = read_bytes(path) if path.exists() else None
        if kept is not None and _serves(kept, key, names):
            return TlsIdentity(pem_of(key), kept)
        write_file(path, certificate := _certify(key, names))
    if kept is not None:
        _log.warning("replaced %s, which no longer served: exporters need the new one", path)
    return TlsIdentity(pem_of(key), certificate)


def stored_key(directory: PeerDirectory) -> _Key | None:
    """One that cannot be opened is an error, never a reason to write another over it."""
    if (file := KeyFile.find(directory.path / OTLP_KEY)) is None:
        return None
    pem = file.key()
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, None), _Key):
            return key
    raise BadFile(
        f"{file.path} does not hold an ECDSA or RSA key",
        remedy=f"Restore it, or delete it and give each exporter the new {OTLP_CERTIFICATE}.",
    )


def _new_key(directory: PeerDirectory) -> _Key:
    key = new_tls_key()
    write_file(directory.path / OTLP_KEY, stored_form(pem_of(key), directory.seal()), private=True)
    return key


def _serves(pem: bytes, key: _Key, names: list[x509.GeneralName]) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        is_pair = certificate.public_key() == key.public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.ExtensionNotFound):
        return False
    is_valid = datetime.now(UTC) < certificate.not_valid_after_utc
    return is_pair and is_valid and set(names) <= set(listed)


def _certify(key: _Key, names: list[x509.GeneralName]) -> bytes:
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fednode OTLP receiver")])
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=1))
        .not_valid_after(NO_END)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
