"""Token and grant files: an address, the certificate to expect there, and a secret."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from fednode.errors import BadFile, FednodeError, InvalidInput
from fednode.files import StrPath, read_json
from fednode.graph.names import check_partition
from fednode.trust.addresses import Address
from fednode.trust.certificate import pem_to_der

_SECRET = re.compile(r"[!-~]{1,256}")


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
    either: Any = Token | Grant
    credential: Credential = read_json(path, either)
    if not isinstance(credential, shape):
        found, needed = type(credential).__name__.lower(), shape.__name__.lower()
        raise BadFile(
            f"{path} is a {found}, and a {needed} is needed",
            remedy=f"Ask the peer's operator for a file from `fednode {needed} create`.",
        )
    checks: dict[str, Callable[[str], object]] = {
        "partition": check_partition,
        "address": Address.parse,
        "certificate": lambda text: pem_to_der(text.encode()),
        "secret": _check_secret,
    }
    for key, check in checks.items():
        try:
            check(getattr(credential, key))
        except FednodeError as error:
            raise BadFile(
                f"{path}: {key}: {error}", remedy="Correct that value, or ask for a new file."
            ) from error
    return credential


def _check_secret(secret: str) -> None:
    if not _SECRET.fullmatch(secret):
        # The value is never quoted.
        raise InvalidInput("it must be 1 to 256 ASCII characters, with no space")
