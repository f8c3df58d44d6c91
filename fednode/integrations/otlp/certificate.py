"""The receiver's own certificate. An exporter checks the host's name, which the peer's lacks."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fednode.errors import BadFile
from fednode.files import read_bytes, write_file
from fednode.rpc.client import TlsIdentity

CERTIFICATE = "otlp.crt"
KEY = "keys/otlp.key"

_LIFE = timedelta(days=3650)


def identity_for(directory: Path, hosts: Iterable[str]) -> TlsIdentity:
    """Keeps the certificate that exporters hold, for as long as it serves these hosts."""
    names, now = [_name(host) for host in sorted(set(hosts))], datetime.now(UTC)
    with suppress(BadFile, ValueError, TypeError, x509.ExtensionNotFound):
        kept = TlsIdentity(read_bytes(directory / KEY), read_bytes(directory / CERTIFICATE))
        old_key = serialization.load_pem_private_key(kept[0], None)
        old = x509.load_pem_x509_certificate(kept[1])
        listed = old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        is_pair = old.public_key() == old_key.public_key()
        if is_pair and set(names) <= set(listed) and now < old.not_valid_after_utc:
            return kept
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fednode OTLP receiver")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFE)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_file(directory / KEY, secret, private=True)
    write_file(directory / CERTIFICATE, certificate.public_bytes(pem))
    return TlsIdentity(secret, certificate.public_bytes(pem))


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
