"""A port's own certificate. An ordinary client checks the host's name, which the peer's lacks."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fednode.errors import BadFile
from fednode.file_writing import write_file
from fednode.files import read_bytes
from fednode.peer.certificates import TlsKey, for_hosts, names_of, new_tls_key, pem_of
from fednode.peer.config import OTLP_CERTIFICATE, OTLP_KEY, WEB_CERTIFICATE, WEB_KEY
from fednode.peer.directory import PeerDirectory
from fednode.peer.keys import KeyFile, stored_form
from fednode.rpc.client import TlsIdentity

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostCertificate:
    key_file: str
    certificate_file: str
    # What its clients must be told when it is replaced.
    advice: str

    def identity(self, directory: PeerDirectory, hosts: Iterable[str]) -> TlsIdentity:
        """Keeps the certificate that clients hold, for as long as it serves these hosts."""
        path = directory.path / self.certificate_file
        with directory.locked():
            key = self.stored_key(directory) or self._new_key(directory)
            kept = read_bytes(path) if path.exists() else None
            if kept is not None and _serves(kept, hosts, key):
                return TlsIdentity(pem_of(key), kept)
            write_file(path, certificate := for_hosts(key, hosts))
        if kept is not None:
            _log.warning("replaced %s, which no longer served: %s", path, self.advice)
        return TlsIdentity(pem_of(key), certificate)

    def certificate(self, directory: PeerDirectory, hosts: Iterable[str]) -> bytes:
        """The same, but with no passphrase unless a new one has to be signed."""
        path, key = directory.path / self.certificate_file, directory.path / self.key_file
        is_sealed = path.exists() and key.exists() and KeyFile.read(key).is_encrypted
        if is_sealed and _serves(kept := read_bytes(path), hosts):
            return kept
        return self.identity(directory, hosts).certificate_pem

    def stored_key(self, directory: PeerDirectory) -> TlsKey | None:
        """One that cannot be opened is an error, never a reason to write another over it."""
        if (file := KeyFile.find(directory.path / self.key_file)) is None:
            return None
        pem = file.key()
        with suppress(ValueError, TypeError, UnsupportedAlgorithm):
            if isinstance(key := serialization.load_pem_private_key(pem, None), TlsKey):
                return key
        raise BadFile(
            f"{file.path} does not contain an ECDSA or RSA key",
            remedy=f"Restore it, or delete it to get a new {self.certificate_file}. "
            f"Then {self.advice}.",
        )

    def _new_key(self, directory: PeerDirectory) -> TlsKey:
        key = new_tls_key()
        stored = stored_form(pem_of(key), directory.seal())
        write_file(directory.path / self.key_file, stored, private=True)
        return key


OTLP = HostCertificate(OTLP_KEY, OTLP_CERTIFICATE, "exporters need the new one")
WEB = HostCertificate(WEB_KEY, WEB_CERTIFICATE, "clients of the JSON API need new token files")


def _serves(pem: bytes, hosts: Iterable[str], key: TlsKey | None = None) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        is_pair = key is None or certificate.public_key() == key.public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.ExtensionNotFound):
        return False
    is_valid = datetime.now(UTC) < certificate.not_valid_after_utc
    return is_pair and is_valid and set(names_of(hosts)) <= set(listed)
