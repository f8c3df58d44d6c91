"""Token and grant files: an address, the certificate to expect there, and a secret."""

from __future__ import annotations

from typing import Literal, TypeVar

import msgspec

from fednode.errors import BadFile, FednodeError
from fednode.files import StrPath, read_json
from fednode.trust.certificate import pem_to_der


class Credential(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, tag_field="type"
):
    version: Literal[1] = 1
    partition: str
    address: str
    certificate: str
    secret: str
    # The rest is for the holder to read. The peer goes by its own records.
    lineage: str = ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.partition} at {self.address}>"

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class Token(Credential, frozen=True, kw_only=True, tag="fednode-token"):
    scope: str = ""
    actor: str = ""


class Grant(Credential, frozen=True, kw_only=True, tag="fednode-grant"):
    ref: str = ""
    expires: str = ""


C = TypeVar("C", Token, Grant)


def read_credential(path: StrPath, shape: type[C]) -> C:
    credential = read_json(path, shape)
    if not (credential.secret.isascii() and credential.secret.isprintable()):
        raise BadFile(f"{path}: the secret holds characters that no secret has")
    try:
        pem_to_der(credential.certificate.encode())
    except FednodeError as error:
        raise BadFile(f"{path}: {error}") from error
    return credential
