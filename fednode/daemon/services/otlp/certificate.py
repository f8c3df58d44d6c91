"""The receiver's own certificate. An exporter checks the host's name, which the peer's lacks."""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fednode.errors import BadFile
from fednode.file_writing import write_file
from fednode.files import read_bytes
from fednode.peer.certificates import TlsKey, new_tls_key, pem_of, self_signed
from fednode.peer.config import OTLP_CERTIFICATE, OTLP_KEY
from fednode.peer.directory import PeerDirectory
from fednode.peer.keys import KeyFile, stored_form
from fednode.rpc.client import TlsIdentity

_log = logging.getLogger(__name__)


def identity_for(directory: PeerDirectory, hosts: Iterable[str]) -> TlsIdentity:
    """Keeps the certificate that exporters hold, for as long as it serves these hosts."""
    names, path = [_name(host) for host in sorted(set(hosts))], directory.path / OTLP_CERTIFICATE
    with directory.locked():
        key = stored_key(directory) or _new_key(directory)
        kept = read_bytes(path) if path.exists() else None
        if kept is not None and _serves(kept, key, names):
            return TlsIdentity(pem_of(key), kept)
        start = datetime.now(UTC) - timedelta(days=1)
        certificate = self_signed(key, "fednode OTLP receiver", names, start)
        write_file(path, certificate)
    if kept is not None:
        _log.warning("replaced %s, which no longer served: exporters need the new one", path)
    return TlsIdentity(pem_of(key), certificate)


def stored_key(directory: PeerDirectory) -> TlsKey | None:
    """One that cannot be opened is an error, never a reason to write another over it."""
    if (file := KeyFile.find(directory.path / OTLP_KEY)) is None:
        return None
    pem = file.key()
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, None), TlsKey):
            return key
    raise BadFile(
        f"{file.path} does not contain an ECDSA or RSA key",
        remedy=f"Restore it, or delete it and give each exporter the new {OTLP_CERTIFICATE}.",
    )


def _new_key(directory: PeerDirectory) -> TlsKey:
    key = new_tls_key()
    write_file(directory.path / OTLP_KEY, stored_form(pem_of(key), directory.seal()), private=True)
    return key


def _serves(pem: bytes, key: TlsKey, names: list[x509.GeneralName]) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        is_pair = certificate.public_key() == key.public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.ExtensionNotFound):
        return False
    is_valid = datetime.now(UTC) < certificate.not_valid_after_utc
    return is_pair and is_valid and set(names) <= set(listed)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
