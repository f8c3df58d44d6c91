"""How the web port is reached: what a token file says of it, and what it shows in a handshake."""

from __future__ import annotations

from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fednode.errors import BadFile
from fednode.files import read_bytes
from fednode.peer.config import WEB_KEY
from fednode.peer.directory import PeerDirectory
from fednode.peer.https.host_certificate import WEB
from fednode.peer.keys import KeyFile
from fednode.rpc.client import TlsIdentity


class WebAccess(NamedTuple):
    """Both are empty if the port is off."""

    url: str = ""
    url_certificate: str = ""


def web_access(directory: PeerDirectory, advertised: str) -> WebAccess:
    """`advertised` is the API's address in the manifest."""
    config = directory.config
    if not config.web.listen:
        return WebAccess()
    if config.web.has_own_certificate:
        root = _own_chain(directory)[-1].public_bytes(Encoding.PEM)
    else:
        root = WEB.certificate(directory, config.web_hosts(advertised))
    return WebAccess(config.web_url(advertised), root.decode())


def web_identity(directory: PeerDirectory, advertised: str) -> TlsIdentity:
    config = directory.config
    if not config.web.has_own_certificate:
        return WEB.identity(directory, config.web_hosts(advertised))
    chain = b"".join(one.public_bytes(Encoding.PEM) for one in _own_chain(directory))
    return TlsIdentity(KeyFile.read(directory.path / (config.web.key or WEB_KEY)).key(), chain)


def _own_chain(directory: PeerDirectory) -> list[x509.Certificate]:
    """Token files hold its root, so that they outlive each renewal."""
    path = directory.path / directory.config.web.certificate
    setting = f"{directory.path / directory.config_name}: web.certificate"
    if not directory.config.web.certificate:
        raise BadFile(f"{setting} is not set, but web.key is", remedy="Set both, or neither.")
    try:
        chain = x509.load_pem_x509_certificates(read_bytes(path))
    except BadFile as error:
        raise error.at(setting) from None
    except (ValueError, x509.InvalidVersion):
        chain = []
    if not chain or chain[-1].issuer != chain[-1].subject:
        raise BadFile(
            f"{setting}: {path} is not a chain of certificates that ends in its root",
            remedy="Put the host's certificate first, then each issuer, and the root last, as PEM.",
        )
    return chain
