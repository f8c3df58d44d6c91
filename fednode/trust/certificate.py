"""TLS certificates as the manifest holds them: exact DER bytes, compared and never parsed."""

from __future__ import annotations

import base64
import re

from fednode.errors import Malformed

# Every certificate carries this one name, so a peer can move without a new certificate.
TLS_NAME = "peer.fednode.invalid"

_BEGIN = b"-----BEGIN CERTIFICATE-----"
_END = b"-----END CERTIFICATE-----"
_PEM = re.compile(_BEGIN + rb"([A-Za-z0-9+/=\s]+)" + _END)


def der_to_pem(der: bytes) -> bytes:
    encoded = base64.b64encode(der)
    rows = [encoded[start : start + 64] for start in range(0, len(encoded), 64)]
    return b"\n".join([_BEGIN, *rows, _END, b""])


def pem_to_der(pem: bytes) -> bytes:
    match = _PEM.fullmatch(pem.strip())
    if match is None:
        raise Malformed("expected exactly one certificate in PEM form")
    try:
        return base64.b64decode(b"".join(match[1].split()), validate=True)
    except ValueError:
        raise Malformed("the certificate's base64 is damaged") from None
