"""What a port needs before it says `ready`. This loads no HTTP library."""

from __future__ import annotations

import secrets
import socket
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fednode.errors import BadFile, PortBusy
from fednode.rpc.client import TlsIdentity
from fednode.trust.addresses import Address


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    # As gRPC does, so that [::] means every interface for each of a peer's ports.
    both = family == socket.AF_INET6 and address.is_wildcard and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise PortBusy(f"cannot listen on {address}: {reason}") from error


def distrust_of(server: ssl.SSLContext, root_pem: str, host: str) -> str:
    """Why a client that trusts only this root would not talk to this host, or nothing."""
    asked, answered = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context(cadata=root_pem)
    dialling = client.wrap_bio(answered, asked, server_hostname=host)
    try:
        for end in (dialling, server.wrap_bio(asked, answered, server_side=True), dialling):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        return str(getattr(error, "verify_message", error.reason))
    return ""


def tls_context(identity: TlsIdentity, scratch: Path) -> ssl.SSLContext:
    """`ssl` takes a key only from a file. It gets one under a password that is never stored."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION
    # Most clients are new processes, with no session to resume.
    context.num_tickets = 0
    password = secrets.token_hex(32).encode()
    try:
        sealed = serialization.load_pem_private_key(identity.key_pem, None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        with tempfile.NamedTemporaryFile(dir=scratch, prefix=".tls-", buffering=0) as file:
            file.write(sealed + identity.certificate_pem)
            context.load_cert_chain(file.name, password=password)
    except (ValueError, TypeError, UnsupportedAlgorithm, ssl.SSLError):
        raise BadFile(
            "the key is not the private key of the first certificate",
            remedy="Name that key, as PEM with no password of its own.",
        ) from None
    except OSError as error:
        raise BadFile(f"cannot write in {scratch}: {error.strerror}") from error
    return context
