"""Credential files: an address, the certificate to expect there, and a secret."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from fednode.errors import (
    BadFile,
    FednodeError,
    InvalidInput,
    NotAPeer,
    NotWithReplicas,
    Unreachable,
)
from fednode.files import CONFIG, StrPath, has_file, is_replica, read_json
from fednode.graph.names import check_partition
from fednode.trust.addresses import Address
from fednode.trust.certificate import pem_to_der

# In a served peer's directory, for whoever can read that.
OWNER_TOKEN = "owner.token"

_SECRET = re.compile(r"[!-~]{1,256}")


class _File(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, tag_field="type"
):
    version: Literal[1] = 1

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class ReplicaAddress(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    address: str
    certificate: str


class Credential(_File, frozen=True, kw_only=True):
    partition: str
    # Both are empty if there are `replicas`.
    address: str
    certificate: str
    secret: str
    # The rest is for the holder to read. The peer goes by its own records.
    lineage: str = ""
    # As this version of the manifest lists them.
    replicas: tuple[ReplicaAddress, ...] = ()
    manifest_version: int = 0

    def to_bytes(self) -> bytes:
        """It has no word of what is not in use, so that the first release can read it."""
        keys = msgspec.to_builtins(self)
        for first, second in (("replicas", "manifest_version"), ("url", "url_certificate")):
            if first in keys and not keys[first]:
                del keys[first], keys[second]
        return msgspec.json.format(msgspec.json.encode(keys)) + b"\n"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.partition} at {self.address or 'its replicas'}>"


class AccessToken(Credential, frozen=True, kw_only=True, tag="fednode-token"):
    scope: str = ""
    actor: str = ""
    # The JSON API's address, and the one root to trust there, as PEM. Empty if it is off.
    url: str = ""
    url_certificate: str = ""


class Grant(Credential, frozen=True, kw_only=True, tag="fednode-grant"):
    ref: str = ""
    expires: str = ""


class EvaluatorCredential(_File, frozen=True, kw_only=True, tag="fednode-evaluator"):
    address: str
    certificate: str
    secret: str

    def __repr__(self) -> str:
        return f"<EvaluatorCredential for {self.address}>"


C = TypeVar("C", AccessToken, Grant, EvaluatorCredential)

# What each is called, and how to get one.
_KINDS: dict[type[_File], tuple[str, str]] = {
    AccessToken: ("a token", "Ask the peer's operator for a file from `fednode token create`."),
    Grant: ("a grant", "Ask the peer's operator for a file from `fednode grant create`."),
    EvaluatorCredential: (
        "an evaluator's credential",
        "Name the file that `fednode evaluator serve` wrote.",
    ),
}


def read_credential(path: StrPath, shape: type[C]) -> C:
    any_kind: Any = AccessToken | Grant | EvaluatorCredential
    credential: _File = read_json(path, any_kind)
    if not isinstance(credential, shape):
        found, (needed, remedy) = _KINDS[type(credential)][0], _KINDS[shape]
        raise BadFile(f"{path} is {found}, and {needed} is needed", remedy=remedy)
    checks: dict[str, Callable[[str], object]] = {
        "partition": check_partition,
        "address": Address.parse,
        "certificate": lambda text: pem_to_der(text.encode()),
        "secret": _check_secret,
    }
    replicas = credential.replicas if isinstance(credential, Credential) else ()
    for key, check in checks.items():
        holders = replicas if replicas and key in ("address", "certificate") else [credential]
        try:
            for holder in holders:
                if hasattr(holder, key):
                    check(getattr(holder, key))
        except FednodeError as error:
            whose = f" of {holder.name!r:.80}" if isinstance(holder, ReplicaAddress) else ""
            raise BadFile(
                f"{path}: {key}{whose}: {error}",
                remedy="Correct that value, or ask for a new file.",
            ) from error
    # A replica that is listed twice would have two votes.
    count = len({pem_to_der(one.certificate.encode()) for one in replicas})
    if replicas and (count != len(replicas) or count < 4 or count % 3 != 1):
        raise BadFile(
            f"{path} lists {count} different replicas in {len(replicas)} entries",
            remedy="It must list 4, 7, 10 or so on, each once. Ask for a new file.",
        )
    return credential


def owner_token_in(directory: Path, if_unserved: str) -> Path:
    """`if_unserved` is the remedy for a peer that has none."""
    if not (has_file(directory, CONFIG) or has_file(directory, OWNER_TOKEN)):
        raise NotAPeer(f"{directory} is not a peer's directory: it has no {CONFIG}")
    if is_replica(directory):
        raise NotWithReplicas(
            f"{directory} is one replica of a partition, and holds no token",
            remedy="Connect with the partition's home, or with a token file.",
        )
    if not has_file(directory, OWNER_TOKEN):
        raise Unreachable(f"the peer in {directory} is not being served", remedy=if_unserved)
    return directory / OWNER_TOKEN


def secret_in(path: Path) -> str:
    return read_credential(path, AccessToken).secret if path.exists() else ""


def _check_secret(secret: str) -> None:
    if not _SECRET.fullmatch(secret):
        # The value is never quoted.
        raise InvalidInput("it must be 1 to 256 ASCII characters, with no space")
